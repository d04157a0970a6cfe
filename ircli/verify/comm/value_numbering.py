"""Value numbering across ranks: values with one number are equal, whichever ranks hold them.

A number stands for an expression over the global inputs. Different numbers say nothing.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain

from ircli.comm.matching import Message
from ircli.comm.posted import PostedOp
from ircli.ir import Attrs, Op, Shape, Value
from ircli.ir.boxes import full_box
from ircli.ir.movement import Group
from ircli.ir.op_rules import types_of
from ircli.ops.elementwise import identity, stop_gradient
from ircli.verify.symmetry.quotient import PATTERN

_NONE: frozenset[int] = frozenset()


class Numbering:
    """Hands out the numbers, and carries them through a `Network` in place of tensors."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._carried: list[frozenset[int]] = []  # for each number, the values carried by loops that it reads

    def number(self, label: Hashable, *operands: int) -> int:
        number = self._numbers.setdefault((label, operands), len(self._carried))
        if number == len(self._carried):
            read = [self._carried[operand] for operand in operands if self._carried[operand]]
            self._carried.append(read[0].union(*read[1:]) if read else _NONE)
        return number

    def new_number(self) -> int:
        return self.number(object())

    def number_results(self, op: Op, operands: list[int]) -> list[int]:
        """Ops without effects are functions of their operands and attributes.

        The operands' types count too: what a backend moves keeps its number, but may arrive in another shape.
        """
        if op.kind.forwards or op.kind in (identity, stop_gradient):
            return operands
        types = types_of(op.results)
        if op.kind.effects:
            return [self.new_number() for _ in types]
        label = op.kind, op.attrs, types_of(op.operands), types
        return [self.number((*label, place), *operands) for place in range(len(types))]

    def number_branch_result(self, condition: int, then: int, otherwise: int) -> int:
        return then if then == otherwise else self.number("if", condition, then, otherwise)

    def number_carried(self, depth: int, *history: int) -> int:
        """A value that a loop at this depth of nesting carries, in any one iteration."""
        number = self.number(("carried", depth), *history)
        self._carried[number] |= {number}
        return number

    def number_loop_result(self, first_condition: int, condition: int, carried: int, steps: Mapping[int, int]) -> int:
        """The last of a carried value. It is known by the `steps` of all that it and the condition depend on."""
        needed: dict[int, int] = {}
        unseen = [condition, carried]
        while unseen:
            for read in self._carried[unseen.pop()]:
                if read in steps and read not in needed:
                    needed[read] = steps[read]
                    unseen.append(steps[read])
        return self.number("while", first_condition, condition, carried, *chain(*sorted(needed.items())))

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[int]]) -> list[list[int]]:
        """Where its movement is known, the ranks in the group do not matter: replicas that reduce apart agree."""
        op = posts[0].op
        if (movement := op.kind.movement) and PATTERN not in op.attrs:  # among classes, it moves otherwise
            results = [movement.deliver(members, op.attrs, self) for members in zip(*operands)]
            return [[result[index] for result in results] for index in range(len(posts))]
        met = self.number((op.kind, Attrs(op.attrs | {"use_calc_stream": None})), *chain(*operands))
        return [
            [self.number(("member", place, index), met) for index in range(len(types_of(post.op.results)))]
            for place, post in enumerate(posts)
        ]

    def split(self, x: int, axis: int, group: Group, sizes: Shape | None) -> list[int]:
        return [self.number(("shard", axis, sizes, index, len(group)), x) for index in range(len(group))]

    def concat(self, parts: Sequence[int], axis: int) -> int:
        return self.number(("concat", axis), *parts)

    def reduce(self, parts: Sequence[int], reduction: str) -> int:
        return self.number(reduction, *parts)

    def zeros_like(self, x: int) -> int:
        return self.number("zeros", x)

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[int]]) -> int:
        if len(messages) == 1 and messages[0].source == full_box(messages[0].shape):
            return messages[0].tensor
        parts = sorted((message.target, message.source, message.tensor) for message in messages)
        boxes = tuple((target, source) for target, source, _ in parts)
        return self.number((result.type, boxes), *(tensor for _, _, tensor in parts))
