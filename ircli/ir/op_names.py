"""Which ops an unknown name may stand for: by what frameworks call them, or else by a slip of the keyboard."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import zip_longest

_SHORT = 4  # letters: up to here one other letter makes another function, as in `tan` and `tanh`, or `selu` and `relu`


def find_meant_ops(name: str, ops: Iterable[str]) -> list[str]:
    """None, unless the name is really like one. An op that only passes and readers write is never among them."""
    import json
    from fnmatch import fnmatchcase
    from importlib.resources import files

    spec = json.loads(files("ircli.specs").joinpath("op_names.json").read_bytes())
    public = [op for op in ops if not any(fnmatchcase(op, pattern) for pattern in spec["internal"])]
    known: dict[str, list[str]] = {}
    for op in public:
        for other in (op, *spec["also"].get(op, ())):
            known.setdefault(_plain(other), []).append(op)
    # The op may stand after its package and before its overload, as in `torch.ops.aten.add.Tensor`.
    parts = [_plain(part) for part in reversed(re.split(r"[.:]+", name))]
    exact = next(filter(None, map(known.get, [_plain(name), *parts])), None)
    near = (op for other, meant in known.items() if _is_slip(parts[0], other) for op in meant)
    return sorted(set(exact or near))[:3]


def _plain(name: str) -> str:
    from unicodedata import normalize

    return re.sub(r"[\W_]", "", normalize("NFKC", name).casefold())


def _is_slip(written: str, name: str) -> bool:
    """Whether two neighbours are swapped, a letter is doubled or, in a longer name, one is wrong, extra or missing."""
    same = next((i for i, pair in enumerate(zip_longest(written, name)) if pair[0] != pair[1]), len(name))
    ours, theirs = written[same:], name[same:]
    if ours[1::-1] + ours[2:] == theirs or (same and ours == name[same - 1] + theirs):
        return True
    return min(len(written), len(name)) > _SHORT and (theirs == ours[1:] or theirs[1:] in (ours, ours[1:]))
