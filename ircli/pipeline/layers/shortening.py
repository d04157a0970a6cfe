"""Leaves out of a program all layers of each run but the first and the last."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import eq
from typing import NamedTuple

from ircli.analysis.layers import common_module, find_layers
from ircli.ir import Literal, Op, Program, Value
from ircli.pipeline.layers.runs import Run, Split, find_links, read_instead

_LONG_RUN = 12
_LONGEST_PERIOD = 6


class ShortModel(NamedTuple):
    program: Program
    runs: Sequence[Run]


def list_short_models(program: Program) -> Iterator[ShortModel]:
    """Those that lack half of the ops or more, the shortest first.

    Passes may treat a layer differently for what it borders on: a stage's last may scatter what it sends. So a long run
    goes without its ends at once, where that costs little, and a short one without its last at the second try.
    """
    if any(op.regions or not op.results or op.kind.effects for op in program.ops):
        return
    if 2 * sum([not op.origin.module for op in program.ops]) > len(program.ops):
        return
    modules = _list_modules(program)
    split = Split(program, [[module] for module in modules])
    if (period := _find_period(split)) > 1:
        split = Split(program, [modules[start : start + period] for start in range(0, len(modules), period)])
    names = (name for entry in program.inputs if entry.aliases for name in (entry.name, *entry.aliases))
    if any(split[name] is not split.rest for name in names):
        return
    runs = list(_find_runs(split))
    for stop in [None, -1] if any(len(run.layers) < _LONG_RUN for run in runs) else [None]:
        trimmed = [Run(layers[1:-1] if len(layers) >= _LONG_RUN else layers[:stop], links) for layers, links in runs]
        if short := _shorten(program, split, [run for run in trimmed if len(run.layers) > 2 and split.is_chain(*run)]):
            yield short


def _shorten(program: Program, split: Split, runs: Sequence[Run]) -> ShortModel | None:
    dropped = {layer for run in runs for layer in run.layers[1:-1]}
    if 2 * sum(len(layer.ops) for layer in dropped) < len(program.ops):
        return None
    joined = {op: joined for run in runs for op, joined in _join_ends(run)}
    short = program.replace(
        inputs=tuple(entry for entry in program.inputs if split[entry.name] not in dropped),
        ops=tuple(joined.get(op, op) for op in program.ops if split[op.origin.module] not in dropped),
        outputs=tuple(output for output in program.outputs if split[output.name] not in dropped),
        left_out={module: len(run.layers) - 2 for run in runs for module in run.layers[-1].modules},
        left_out_names=frozenset(value.name for layer in dropped for value in layer.values),
    )
    return ShortModel(short, runs) if _is_in_order(short) else None


def _list_modules(program: Program) -> list[str]:
    """The module of each layer: the innermost that has all its products. None, unless each has one of its own."""
    modules = []
    for layer in find_layers(program):
        products = [op for op in map(program.ops.__getitem__, layer.ops) if op.kind.flop_rule]
        modules.append(".".join(common_module(*(op.origin.module for op in products))))
    ordered = sorted(f"{module}." for module in modules)
    return modules if all(modules) and not any(b.startswith(a) for a, b in pairwise(ordered)) else []


def _find_period(split: Split) -> int:
    """After how many layers their kinds come round again. Local and global attention may differ in a mask alone."""
    numbers: dict[Hashable, int] = {}
    shared = ((value for value in layer.args if split.readers[value] > 2) for layer in split.layers)
    kinds = [numbers.setdefault((x.structure, *values), len(numbers)) for x, values in zip(split.layers, shared)]
    return max(range(1, _LONGEST_PERIOD + 1), key=lambda period: sum(map(eq, kinds, kinds[period:])))


def _find_runs(split: Split) -> Iterator[Run]:
    """The model's first and last layer are in none: their gradients begin and end otherwise.

    Where layers pass on several values, it may take as many layers until one value has reached the others, and so has
    a gradient or needs one. A run then spares that many at each end.
    """
    latest = None
    for links, pairs in groupby(pairwise(split.layers[1:-1]), lambda pair: find_links(*pair)):
        if links and links.forward:
            layers = list(dict.fromkeys(layer for pair in pairs for layer in pair if layer is not latest))
            latest, passed = layers[-1], len(links.forward)
            yield Run(layers[passed:-passed] if passed > 1 else layers, links)


def _join_ends(run: Run) -> Iterator[tuple[Op, Op]]:
    """The ops of the first and the last layer, each with one that reads the other layer in place of its neighbour."""
    first, last = run.layers[0], run.layers[-1]
    for layer, other, links in ((first, last, run.links.backward), (last, first, run.links.forward)):
        yield from read_instead(layer, {layer.args[index]: other.values[number] for index, number in links.items()})


def _is_in_order(program: Program) -> bool:
    """Whether each value is defined before it is read."""
    defined: set[Value] = {entry.value for entry in program.inputs}
    for op in program.ops:
        if not all(value in defined or type(value) is Literal for value in op.operands):
            return False
        defined.update(op.results)
    return all(output.value in defined or type(output.value) is Literal for output in program.outputs)
