"""Puts the layers that a short model lacks into a program that passes have made of it.

What the passes made of a run's first and last layer must again be a run. The layers between are then copies of the
last, under the names, modules and lines of those that were left out. An op that only one of the two has, such as a
transfer to the next stage, belongs to the rest of the program. In a scheduled program a layer's ops lie in several
functions, and its values pass through their calls.
"""

from __future__ import annotations

import re
from bisect import bisect, bisect_left
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import accumulate, chain, count, repeat
from typing import Generic, TypeVar

from ircli.ir import Input, Op, Origin, Output, Program, Value
from ircli.ir.builder import stem_of
from ircli.pipeline.layers.runs import Layer, Run, Split, find_links, read_instead
from ircli.support.errors import Location

T = TypeVar("T")
Port = TypeVar("Port", Input, Output)
Copies = tuple[T, ...]  # one for each layer of a run but the first
Values = dict[Value, Copies[Value]]

_QUOTED = re.compile("`([^`]*)`")


class DoesNotRepeat(Exception):
    """The passes have treated two like layers differently, or copies could not be told apart."""


class Repeater:
    """Serves all programs made of one short model. What those share, their copies share."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.copiers = [_Copier(run.layers) for run in runs]
        self.latest: tuple[Program, Program] | None = None

    def repeat(self, program: Program) -> Program:
        if self.latest is None or self.latest[0] is not program:  # many passes change nothing
            self.latest = program, self._repeat(program)
        return self.latest[1]

    def _repeat(self, program: Program) -> Program:
        split = Split(program, [layer.modules for copier in self.copiers for layer in copier.ends])
        pairs = list(zip(split.layers[::2], split.layers[1::2]))
        for first, last in pairs:
            split.rest.ops += _remove_unmatched(first, last)
        ops, inputs, outputs = _Slots(*split.blocks), _Slots(program.inputs), _Slots(program.outputs)
        for copier, (first, last) in zip(self.copiers, pairs):
            values, joins = _copy_values(split, first, last, copier)
            ops.fill(first.ops, last.ops, [copier.copy_op(op, values) for op in last.ops])
            inputs.fill(first.inputs, last.inputs, [copier.copy_port(entry, values) for entry in last.inputs])
            outputs.fill(first.outputs, last.outputs, [copier.copy_port(output, values) for output in last.outputs])
            for op, joined in read_instead(first, joins):
                ops.replace(op, joined)
        for op, rebuilt in split.calls.rebuild([ops.join(block) for block in range(1, len(split.blocks))]):
            ops.replace(op, rebuilt)
        whole = program.replace(inputs=inputs.join(), ops=ops.join(), outputs=outputs.join())
        whole = whole.replace(left_out={}, left_out_names=frozenset())
        names = [value.name for value in whole.values()]
        if len(set(names)) < len(names):
            raise DoesNotRepeat
        return whole


def _copy_values(split: Split, first: Layer, last: Layer, copier: _Copier) -> tuple[Values, dict[Value, Value]]:
    """What each copy of the last layer has in place of that one's values, and what the first must now read."""
    links = find_links(first, last)
    if links is None or not split.is_chain([first, last], links):
        raise DoesNotRepeat
    own = {value: copier.copy_value(value) for value in last.values}
    for number in links.forward.values():  # named as the first layer's is, since the next stage takes names too
        inner, leaving = first.values[number], last.values[number]
        own[inner] = copier.copy_value(inner)
        own[leaving] = *own[inner][1:], leaving
        if own[inner][0] is not inner:
            raise DoesNotRepeat

    def copy(value: Value) -> Copies[Value]:
        """Who else reads the value must find it in the place that its source has among the copies of that."""
        if (source := split.calls.sources.get(value, value)) not in own:
            raise DoesNotRepeat
        copies = own[value] if value is source else copier.copy_value(value)
        if (copies[0] is value) != (own[source][0] is source):
            raise DoesNotRepeat
        return copies

    values, joins = dict(own), {}
    for (ours, theirs), source in dict(zip(zip(first.operands, last.operands), first.reads)).items():
        if source in last.numbers:
            joins[ours], *later = split.calls.pass_on(ours, copy)
            values[theirs] = *later, theirs
        elif theirs is not ours and theirs in split.calls.sources:
            values[theirs] = split.calls.pass_on(theirs, copy)
    return values, joins


def _remove_unmatched(first: Layer, last: Layer) -> list[Op]:
    """Takes the ops out of two layers that the other has no match for."""
    blocks = _match(*(tuple([_outline(op, layer) for op in layer.ops]) for layer in (first, last)))
    ops = first.ops + last.ops
    first.ops = [op for start, _, size in blocks for op in first.ops[start : start + size]]
    last.ops = [op for _, start, size in blocks for op in last.ops[start : start + size]]
    matched = {*first.ops, *last.ops}
    return [op for op in ops if op not in matched]


def _outline(op: Op, layer: Layer) -> Hashable:
    return op.kind, layer.split_path(op.origin.module), op.origin.phase, op.results[0].type.bare


@cache
def _match(first: Sequence[Hashable], last: Sequence[Hashable]) -> Sequence[tuple[int, int, int]]:
    return SequenceMatcher(None, first, last, autojunk=False).get_matching_blocks()


class _Slots(Generic[T]):
    """The inputs or outputs of a program, or the ops of its blocks, each as the list of those that take its place."""

    def __init__(self, *blocks: Sequence[T]) -> None:
        self.slots = [[item] for item in chain(*blocks)]
        self.places = dict(zip(map(id, chain(*blocks)), count()))
        self.starts = list(accumulate(map(len, blocks), initial=0))

    def replace(self, old: T, new: T) -> None:
        self.slots[self.places[id(old)]][-1] = new

    def fill(self, first: Sequence[T], last: Sequence[T], copies: Sequence[Copies[T]]) -> None:
        """A stretch of one layer is followed by the same stretch of the other. The copies go between the two."""
        firsts, lasts = ([self.places[id(item)] for item in items] for items in (first, last))
        for place, each in zip(lasts, copies):
            self.slots[place][-1] = each[-1]
        start = 0
        while start < len(copies):
            is_forward = firsts[start] < lasts[start]
            early, late = (firsts, lasts) if is_forward else (lasts, firsts)
            stop = bisect_left(early, late[start])
            is_in_one_block = bisect(self.starts, early[start]) == bisect(self.starts, late[stop - 1])
            if not is_in_one_block or (stop < len(copies) and early[stop] < late[stop - 1]):
                raise DoesNotRepeat
            *layers, _ = zip(*copies[start:stop])
            self.slots[late[start]][:0] = chain.from_iterable(layers if is_forward else reversed(layers))
            start = stop

    def join(self, block: int = 0) -> tuple[T, ...]:
        return tuple(chain.from_iterable(self.slots[self.starts[block] : self.starts[block + 1]]))


class _Copier:
    """Copies what passes made of the last of some layers. A name that they gave starts with one that it had."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.ends, self.count = (layers[0], layers[-1]), len(layers) - 1
        self.modules = list(zip(*(layer.modules for layer in layers[1:])))
        names = list(zip(*([*layer.modules, *[value.name for value in layer.values]] for layer in layers)))
        names[:0] = [tuple([stem_of(name) for name in each]) for each in names if stem_of(each[-1]) != each[-1]]
        self.names = {each[0]: each[:-1] for each in names} | {each[-1]: each[1:] for each in names}
        lines = set(zip(*map(_list_lines, layers[1:])))
        self.lines = {each[-1]: each for each in lines}
        if len(self.lines) < len(lines):
            raise DoesNotRepeat
        self.copy_value, self.copy_origin = cache(self._copy_value), cache(self._copy_origin)
        self.ops: dict[Hashable, Copies[Op]] = {}

    def copy_name(self, name: str) -> Copies[str]:
        stem = name
        while stem and stem not in self.names:
            stem = stem.rpartition(".")[0]
        ending = name[len(stem) :]
        return tuple([each + ending for each in self.names[stem]]) if stem else (name,) * self.count

    def copy_path(self, path: str) -> Copies[str]:
        index, ending = self.ends[-1].split_path(path)
        return tuple([module + ending for module in self.modules[index]])

    def copy_line(self, line: Location | None) -> Copies[Location | None]:
        return self.lines.get(line) or (line,) * self.count

    def _copy_value(self, value: Value) -> Copies[Value]:
        own, type_ = value.name, value.type
        return tuple([value if name == own else Value(name, type_) for name in self.copy_name(own)])

    def _copy_origin(self, origin: Origin) -> Copies[Origin]:
        parts = _QUOTED.split(origin.reason)
        texts = [self.copy_name(part) if index % 2 else (part,) * self.count for index, part in enumerate(parts)]
        lines, written_at = self.copy_line(origin.location), self.copy_line(origin.written_at)
        modules, reasons = self.copy_path(origin.module), map("`".join, zip(*texts))
        return tuple(map(Origin, lines, modules, repeat(origin.phase), reasons, written_at, repeat(origin.step)))

    def copy_op(self, op: Op, values: Values) -> Copies[Op]:
        """`values` has all that the op does not share with its copies."""
        reads = [values.get(value) or (value,) * self.count for value in op.operands]
        results = [values[value] for value in op.results]
        if (key := (op, *reads, *results)) not in self.ops:
            fields = zip(zip(*reads) if reads else repeat(()), zip(*results), self.copy_origin(op.origin))
            kind, attrs, needs = op.kind, op.attrs, op.needs
            self.ops[key] = tuple([Op(kind, ins, outs, attrs, origin, (), needs) for ins, outs, origin in fields])
        return self.ops[key]

    def copy_port(self, port: Port, values: Values) -> Copies[Port]:
        fields = zip(self.copy_path(port.name), values[port.value], self.copy_line(port.location))
        return tuple([port._replace(name=name, value=value, location=line) for name, value, line in fields])


def _list_lines(layer: Layer) -> Iterator[Location | None]:
    yield from [op.origin.location for op in layer.ops]
    yield from [op.origin.written_at for op in layer.ops]
    yield from [entry.location for entry in layer.inputs] + [output.location for output in layer.outputs]
