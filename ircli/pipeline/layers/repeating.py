"""Puts the layers that a short model lacks into a program that passes have made of it.

What the passes made of a run's first and last layer must again be a run. The layers between are then copies of the
last, under the names, modules and lines of those that were left out. An op that only one of the two has, such as a
transfer to the next stage, belongs to the rest of the program.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache
from itertools import chain, count, repeat
from typing import Generic, TypeVar

from ircli.ir import Input, Op, Origin, Output, Program, Value
from ircli.ir.builder import stem_of
from ircli.pipeline.layers.runs import Layer, Run, Split, find_links, read_instead
from ircli.support.errors import Location

T = TypeVar("T")
Port = TypeVar("Port", Input, Output)
Copies = tuple[T, ...]  # one for each layer of a run but the first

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
        split = Split(program, [layer.module for copier in self.copiers for layer in copier.ends])
        pairs = [[split[layer.module] for layer in copier.ends] for copier in self.copiers]
        for first, last in pairs:
            split.rest.ops += _remove_unmatched(first, last)
        ops, inputs, outputs = _Slots(program.ops), _Slots(program.inputs), _Slots(program.outputs)
        for copier, (first, last) in zip(self.copiers, pairs):
            links = find_links(first, last)
            if links is None or not split.is_chain([first, last], links):
                raise DoesNotRepeat
            own = [copier.copy_value(value) for value in last.values]
            if any(own[number][-1] is not last.values[number] for number in links.forward.values()):
                raise DoesNotRepeat
            values = dict(zip(last.values, own))
            values |= {last.args[i]: (last.args[i], *own[number][:-1]) for i, number in links.forward.items()}
            values |= {last.args[i]: (*own[number][1:], last.args[i]) for i, number in links.backward.items()}
            ops.fill(first.ops, last.ops, [copier.copy_op(op, values) for op in last.ops])
            inputs.fill(first.inputs, last.inputs, [copier.copy_port(entry) for entry in last.inputs])
            outputs.fill(first.outputs, last.outputs, [copier.copy_port(output) for output in last.outputs])
            for op, joined in read_instead(first, {i: own[number][0] for i, number in links.backward.items()}):
                ops.replace(op, joined)
        whole = program.replace(inputs=inputs.join(), ops=ops.join(), outputs=outputs.join(), left_out={})
        names = [value.name for value in whole.values()]
        if len(set(names)) < len(names):
            raise DoesNotRepeat
        return whole


def _remove_unmatched(first: Layer, last: Layer) -> list[Op]:
    """Takes the ops out of two layers that the other has no match for."""
    blocks = _match(*(tuple([_outline(op, layer) for op in layer.ops]) for layer in (first, last)))
    ops = first.ops + last.ops
    first.ops = [op for start, _, size in blocks for op in first.ops[start : start + size]]
    last.ops = [op for _, start, size in blocks for op in last.ops[start : start + size]]
    matched = {*first.ops, *last.ops}
    return [op for op in ops if op not in matched]


def _outline(op: Op, layer: Layer) -> Hashable:
    return op.kind, op.origin.module[len(layer.module) :], op.results[0].type.bare


@cache
def _match(first: Sequence[Hashable], last: Sequence[Hashable]) -> Sequence[tuple[int, int, int]]:
    return SequenceMatcher(None, first, last, autojunk=False).get_matching_blocks()


class _Slots(Generic[T]):
    """The ops, inputs or outputs of a program, each as the list of those that take its place."""

    def __init__(self, items: Sequence[T]) -> None:
        self.slots = [[item] for item in items]
        self.places = dict(zip(map(id, items), count()))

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
            if stop < len(copies) and early[stop] < late[stop - 1]:
                raise DoesNotRepeat
            *layers, _ = zip(*copies[start:stop])
            self.slots[late[start]][:0] = chain.from_iterable(layers if is_forward else reversed(layers))
            start = stop

    def join(self) -> tuple[T, ...]:
        return tuple(chain.from_iterable(self.slots))


class _Copier:
    """Copies what passes made of the last of some layers. A name that they gave starts with one that it had."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.ends, self.count = (layers[0], layers[-1]), len(layers) - 1
        self.modules = tuple(layer.module for layer in layers[1:])
        names = list(zip(*([layer.module, *[value.name for value in layer.values]] for layer in layers)))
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
        ending = path[len(self.modules[-1]) :]
        return tuple([module + ending for module in self.modules])

    def copy_line(self, line: Location | None) -> Copies[Location | None]:
        return self.lines.get(line) or (line,) * self.count

    def _copy_value(self, value: Value) -> Copies[Value]:
        *names, last = self.copy_name(value.name)
        return *map(Value, names, repeat(value.type)), value if last == value.name else Value(last, value.type)

    def _copy_origin(self, origin: Origin) -> Copies[Origin]:
        parts = _QUOTED.split(origin.reason)
        texts = [self.copy_name(part) if index % 2 else (part,) * self.count for index, part in enumerate(parts)]
        lines, written_at = self.copy_line(origin.location), self.copy_line(origin.written_at)
        modules, reasons = self.copy_path(origin.module), map("`".join, zip(*texts))
        return tuple(map(Origin, lines, modules, repeat(origin.phase), reasons, written_at, repeat(origin.step)))

    def copy_op(self, op: Op, values: dict[Value, Copies[Value]]) -> Copies[Op]:
        """`values` has all that the op does not share with its copies."""
        reads = [values.get(value) or (value,) * self.count for value in op.operands]
        if (key := (op, *reads)) not in self.ops:
            operands = zip(*reads) if reads else repeat(())
            fields = zip(operands, zip(*[values[value] for value in op.results]), self.copy_origin(op.origin))
            kind, attrs, needs = op.kind, op.attrs, op.needs
            self.ops[key] = tuple([Op(kind, ins, outs, attrs, origin, (), needs) for ins, outs, origin in fields])
        return self.ops[key]

    def copy_port(self, port: Port) -> Copies[Port]:
        fields = zip(self.copy_path(port.name), self.copy_value(port.value), self.copy_line(port.location))
        return tuple([port._replace(name=name, value=value, location=line) for name, value, line in fields])


def _list_lines(layer: Layer) -> Iterator[Location | None]:
    yield from [op.origin.location for op in layer.ops]
    yield from [op.origin.written_at for op in layer.ops]
    yield from [entry.location for entry in layer.inputs] + [output.location for output in layer.outputs]
