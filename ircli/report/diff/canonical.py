"""Prints two programs so that their texts are equal exactly when `diff` takes them for the same.

The text form holds all of a program, so whatever is not taken out here is compared. The old program's values take
the names of their counterparts in the new one. That renaming is one to one: a poor match can make a diff longer,
but never hide a difference.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ircli.formats.native.text import Printer
from ircli.ir import Block, Literal, Names, Op, Origin, Program, Value
from ircli.report.alignment import align, gaps


def comparable_lines(old: Program, new: Program) -> tuple[list[str], list[str]]:
    new_names = _names(new, {})
    old_names = _names(old, {ours: new_names[theirs] for ours, theirs in _counterparts(old, new)})
    return _lines(old.replace(name=new.name), old_names), _lines(new, new_names)


def _names(program: Program, wanted: Mapping[Value, str]) -> dict[Value, str]:
    """A name of its own for each value. An input goes by its outside name."""
    names = Names()
    given = {entry.value: names.fresh(entry.name) for entry in program.inputs}
    given |= {value: names.fresh(name) for value, name in wanted.items()}
    return given | {value: names.fresh(value.name) for value in program.values() if value not in given}


def _counterparts(old: Program, new: Program) -> Iterator[tuple[Value, Value]]:
    for ours, theirs in _match_ops(old, new):
        yield from zip(ours.results, theirs.results)
        for our_region, their_region in zip(ours.regions, theirs.regions):
            yield from zip(our_region.args, their_region.args)


def _match_ops(old: Program, new: Program) -> Iterator[tuple[Op, Op]]:
    """Ops pair up by what they do to what; those left over, by their kind; and the last, by their place."""
    old_ops, new_ops = list(old.walk()), list(new.walk())
    pairs = align(_outlines(old), _outlines(new))
    yield from ((old_ops[i], new_ops[j]) for i, j in pairs)
    for removed, added in gaps(pairs, len(old_ops), len(new_ops)):
        yield from _match_loosely(old_ops[removed.start : removed.stop], new_ops[added.start : added.stop])


def _match_loosely(old: Sequence[Op], new: Sequence[Op]) -> Iterator[tuple[Op, Op]]:
    pairs = align([op.kind for op in old], [op.kind for op in new])
    for removed, added in list(gaps(pairs, len(old), len(new))):
        pairs += zip(reversed(removed), reversed(added))  # later ops most likely read the last of a stretch
    return ((old[i], new[j]) for i, j in pairs)


def _outlines(program: Program) -> list[Hashable]:
    """Each op's kind and module, and what made its operands. No name of an intermediate value is in it."""
    producers: dict[Value, Hashable] = {entry.value: entry.name for entry in program.inputs}
    outlines: list[Hashable] = []
    for op in program.walk():
        operands = [value.name if isinstance(value, Literal) else producers.get(value) for value in op.operands]
        outlines.append((op.kind, op.origin.module, *operands))
        producers.update(dict.fromkeys(op.results, op.kind))
    return outlines


def _lines(program: Program, names: Mapping[Value, str]) -> list[str]:
    renamed = {value: Value(name, value.type) for value, name in names.items()}

    def values(old: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([renamed.get(value, value) for value in old])

    def ops(old: Iterable[Op]) -> tuple[Op, ...]:
        return tuple(
            op.replace(
                operands=values(op.operands),
                results=values(op.results),
                regions=tuple(Block(ops(r.ops), values(r.yields), values(r.args)) for r in op.regions),
                origin=Origin(module=op.origin.module, phase=op.origin.phase),
            )
            for op in old
        )

    plain = program.replace(
        inputs=tuple(entry._replace(value=renamed[entry.value], location=None) for entry in program.inputs),
        ops=ops(program.ops),
        outputs=tuple(out._replace(value=renamed.get(out.value, out.value), location=None) for out in program.outputs),
        dims=dict(sorted(program.dims.items())),
        groups={},
    )
    return Printer(plain, origins=True).text().split("\n")[1:-1]
