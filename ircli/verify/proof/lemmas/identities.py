"""A plug-in's lemmas. Each is an identity between two functions of tensors, so it can be tested, and sees no facts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from inspect import signature
from typing import TYPE_CHECKING

from ircli.ir import REGISTRY, Attrs, Block, Builder, IllFormed, Literal, Op, OpDef, Sym, TensorType, Value, trace
from ircli.support.plugin_faults import PluginFault
from ircli.support.plugins import calling_plugin
from ircli.verify.proof.facts import AbstractValue, Step
from ircli.verify.proof.lemmas.table import LEMMAS, Lemma, Results, lemmas_for

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

Types = tuple[TensorType, ...]
Bound = dict[Value, AbstractValue]  # by the arguments of the left side

IDENTITIES: list[Identity] = []


def add_lemma(
    name: str, left: Callable[..., Sym], right: Callable[..., Sym], example: Sequence[TensorType] | None = None
) -> None:
    """Where a rank computes `left`, the proof may take it for `right`. `example` has types that both can take."""
    identity = Identity(name, left, right, example)
    IDENTITIES.append(identity)
    why = f"An identity, declared at {identity.location}."
    LEMMAS.append(Lemma(name, why, lambda kind: kind is identity.kinds[-1], identity.derive, is_first=False))
    lemmas_for.cache_clear()


class Identity:
    """Each side is a composite that no program can name. `kinds` are those of the left side's ops."""

    def __init__(
        self, name: str, left: Callable[..., Sym], right: Callable[..., Sym], example: Sequence[TensorType] | None
    ) -> None:
        self.name, self.location = name, calling_plugin()
        operands = list(signature(left).parameters)
        self.left, self.right = (_declare_side(name, operands, side) for side in (left, right))
        types = tuple(example or [TensorType((4, 4), "f32")] * len(operands))
        if (pattern := self._trace(types)) is None:
            raise PluginFault(f"the sides of the lemma {name!r} must each give one tensor, of one type", self.location)
        self._pattern, self.kinds = pattern, [op.kind for op in pattern.ops]
        read = {value for op in pattern.ops for value in op.operands}.union(pattern.yields)
        is_plain = all(len(op.results) == 1 and not (op.kind.effects or op.regions) for op in pattern.ops)
        if not (pattern.ops and is_plain and read.issuperset([*pattern.args, *(op.results[0] for op in pattern.ops)])):
            message = f"the left side of the lemma {name!r} must compute its result from all its operands"
            raise PluginFault(message, self.location, "use ops with one result and no effects, and read each result")

    def _trace(self, types: Types) -> Block | None:
        """The left side on such operands, if the right side then gives a tensor of the same type."""
        left, right = (trace(side, types, Attrs()) for side in (self.left, self.right))
        is_alike = len(left.yields) == 1 and [x.type for x in left.yields] == [x.type for x in right.yields]
        return left if is_alike else None

    def derive(self, step: Step, deriver: Deriver) -> Results:
        """Only an op that the rank has written is rewritten, so identities cannot lead round in a circle."""
        if step.within or step.op.kind is not self.kinds[-1]:
            return None
        for operands in self._list_operands(step):
            builder, types = Builder(), tuple(known.type for known in operands)
            builder.emit(self.right, list(map(builder.value, types)))
            results = deriver.derive(Step(step.rank, builder.ops[-1], operands, step, step.guards))
            if results[0].is_known:
                deriver.equalities.identities.setdefault((self, types), step.op.origin.location)
                return results
        return None

    def _list_operands(self, step: Step) -> Iterator[list[AbstractValue]]:
        """The example's ops tell which tensors are the operands. Attributes and numbers may depend on their types."""
        for bound in _match_op(self._pattern, self._pattern.ops[-1], step, {}, is_exact=False):
            operands, pattern = [bound[arg] for arg in self._pattern.args], None
            with suppress(IllFormed):
                pattern = self._trace(tuple(known.type for known in operands))
            if pattern and pattern.ops and pattern.yields == pattern.ops[-1].results:
                matches = _match_op(pattern, pattern.ops[-1], step, dict(zip(pattern.args, operands)), is_exact=True)
                yield from [] if next(matches, None) is None else [operands]


def _declare_side(name: str, operands: Sequence[str], side: Callable[..., Sym]) -> OpDef:
    kind = OpDef(f"the lemma {name!r}", ", ".join(operands), "")
    del REGISTRY[kind.name]
    kind.decomposition(side)
    return kind


def _match_op(pattern: Block, op: Op, step: Step, bound: Bound, is_exact: bool) -> Iterator[Bound]:
    """Each way in which the step, with those that made its operands, is that op of the pattern."""
    if op.kind is not step.op.kind or len(op.operands) != len(step.operands) or len(step.op.results) != 1:
        return
    if is_exact and (op.attrs != step.op.attrs or op.results[0].type is not step.op.results[0].type.bare):
        return
    own = list(zip(step.op.operands, step.operands))
    for order in [own, own[::-1]] if op.kind.commutes else [own]:
        ways = [bound]
        for wanted, (value, known) in zip(op.operands, order):
            ways = [way for each in ways for way in _match_value(pattern, wanted, value, known, each, is_exact)]
        yield from ways


def _match_value(
    pattern: Block, wanted: Value, value: Value, known: AbstractValue, bound: Bound, is_exact: bool
) -> Iterator[Bound]:
    if isinstance(wanted, Literal) or isinstance(value, Literal):
        if isinstance(wanted, Literal) and isinstance(value, Literal) and (not is_exact or wanted.name == value.name):
            yield bound
    elif wanted in pattern.args:
        if bound.get(wanted, known) is known and not known.is_stack:
            yield bound | {wanted: known}
    elif known.made_by:
        op = next(op for op in pattern.ops if wanted in op.results)
        yield from _match_op(pattern, op, known.made_by, bound, is_exact)


def apply_identities(step: Step, results: list[AbstractValue], deriver: Deriver) -> list[AbstractValue]:
    """For a composite, which the table's later lemmas do not see. `results` are those of its decomposition."""
    for identity in IDENTITIES:
        if not any(known.is_known for known in results):
            results = list(identity.derive(step, deriver) or results)
    return results


def may_be_rewritten(kind: OpDef) -> bool:
    """Such an op need not be one of the whole program's, so an operand at another share is no flaw."""
    return any(kind in identity.kinds for identity in IDENTITIES)
