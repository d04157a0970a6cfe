"""A builder that puts broadcasts off.

StableHLO broadcasts every operand to its result's shape. Here a broadcast, like a tensor of one number, stays a
promise until an op needs it in full. Elementwise ops work on what lies beneath, and take such numbers as literals.
So lowerings can be plain arithmetic, and no pass has to find layouts for tensors that only repeat others.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

from ircli.ir import Attrs, Builder, Literal, Number, OpDef, Operand, Shape, Sym, TensorType, Value, dtypes
from ircli.ir.builder import infer
from ircli.ir.rewriting.folding import Elements, Numbers, RecordingBuilder, fold
from ircli.ops.creation import arange, constant, full
from ircli.ops.elementwise import add, logical_and, logical_or, maximum, minimum, multiply, where
from ircli.ops.shape import broadcast_to, concat, reshape, transpose

_FOLDED_UP_TO = 64  # elements: enough for any list of sizes or paddings


class Repeated(Sym):
    """`core`, a smaller tensor or a literal, broadcast to `full_type`. Asking for `value` emits the broadcast."""

    __slots__ = ("core", "full_type")

    def __init__(self, builder: Builder, core: Value, full_type: TensorType) -> None:
        self.builder, self.core, self.full_type = builder, core, full_type

    @property
    def type(self) -> TensorType:
        return self.full_type

    @property
    def number(self) -> Number | None:
        """The number, if one fills the tensor."""
        return self.core.number if isinstance(self.core, Literal) else None

    @property
    def value(self) -> Value:  # type: ignore[override]
        # Never kept: the next user may stand outside the region that this one is in.
        if self.number is not None:
            return self.builder.emit(full, [], {"shape": self.shape, "value": self.number, "dtype": self.dtype})[0]
        kind = reshape if self.core.tensor.size == self.full_type.size else broadcast_to
        return self.builder.emit(kind, [self.core], {"shape": self.shape})[0]


def _core(x: Operand) -> Value:
    if isinstance(x, Repeated):
        return x.core
    return x.value if isinstance(x, Sym) else Literal(x)


def _type_of(x: Operand) -> TensorType:
    return (x.type if isinstance(x, Sym) else Literal(x).tensor).bare


def _neutral_operand(kind: OpDef, dtype: str) -> Number | None:
    """The operand with which a commutative op yields its other operand."""
    lowest, highest = dtypes.limits(dtype)
    return {add: 0, multiply: 1, logical_and: True, logical_or: False, maximum: lowest, minimum: highest}.get(kind)


def _align_shape(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _drop_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@cache
def _infer_type(kind: OpDef, operands: tuple[TensorType, ...], attrs: tuple[tuple[str, Any], ...]) -> TensorType:
    (result,) = infer(kind, [Value("", type_) for type_ in operands], Attrs(attrs))[1]
    return result.tensors[0]


def _result_type(kind: OpDef, operands: Sequence[Operand], attrs: dict[str, Any]) -> TensorType:
    types = tuple(map(_type_of, operands))
    return _infer_type(kind, types, tuple([(key, tuple(v) if type(v) is list else v) for key, v in attrs.items()]))


class LazyBuilder(RecordingBuilder):
    def fill(self, number: Number, shape: Shape, dtype: str) -> Sym:
        number = float(number) if dtypes.is_float(dtype) else dtypes.convert(number, dtype)
        return Repeated(self, Literal(number), TensorType(shape, dtype))

    def table(self, numbers: Sequence[Number], shape: Shape, dtype: str) -> Sym:
        """A constant, from all its elements or from the one that fills it."""
        if len(numbers) == 1 or not numbers:
            return self.fill(numbers[0] if numbers else 0, shape, dtype)
        return self.call(constant, values=numbers, shape=shape, dtype=dtype)

    def iota(self, shape: Shape, axis: int, dtype: str) -> Sym:
        counted = self.call(arange, size=shape[axis], dtype=dtype)
        return counted.reshape((shape[axis],) + (1,) * (len(shape) - axis - 1)).broadcast_to(shape)

    def is_iota(self, x: Sym, axis: int) -> bool:
        core = _core(x)
        op = self.find_producer(self.look_through(core, reshape), arange)
        return op is not None and op.attrs["size"] == x.shape[axis] == _align_shape(core.shape, x.ndim)[axis]

    def find_numbers(self, x: Operand) -> Numbers:
        """The one number that fills x, or the elements of a short list of integers. Empty if they are not known."""
        if not isinstance(x, Sym):
            return (x,)
        if x.number is not None:
            return (dtypes.convert(x.number, x.dtype),)
        core = _core(x)
        op = self.find_producer(self.look_through(core, reshape), constant)
        if op is None or dtypes.is_float(x.dtype):
            return ()
        return op.attrs["values"] if core.tensor.size == x.type.size <= _FOLDED_UP_TO else ()

    def elements(self, x: Sym) -> Numbers | None:
        """As `find_numbers`, with every element listed."""
        numbers = self.find_numbers(x)
        return numbers * (x.type.size // len(numbers)) if numbers and x.type.size <= _FOLDED_UP_TO else None

    def call_many(self, kind: OpDef, *operands: Operand, **attrs: Any) -> list[Sym]:
        if kind.is_pointwise:
            return [self._elementwise(kind, operands, attrs)]
        syms = [*map(self.sym, operands)]
        simpler = None
        if kind.rearranges and not (kind.variadic or kind.variadic_results):
            simpler = self._rearrange(kind, syms[0], _result_type(kind, operands, attrs), attrs)
        elif kind is concat and not attrs.get("axis") and dtypes.is_integer(syms[0].dtype):
            simpler = self._fold_concat(syms, _result_type(kind, operands, attrs))
        return self._emit_syms(kind, [x.value for x in syms], attrs) if simpler is None else [simpler]

    def _emit_syms(self, kind: OpDef, operands: Sequence[Value], attrs: dict[str, Any]) -> list[Sym]:
        return [Sym(self, value) for value in self.emit(kind, operands, attrs)]

    def _repeat(self, core: Value, full_type: TensorType) -> Sym:
        return Sym(self, core) if core.type.bare is full_type else Repeated(self, core, full_type)

    def _elementwise(self, kind: OpDef, operands: Sequence[Operand], attrs: dict[str, Any]) -> Sym:
        if all(type(x) is Sym and dtypes.is_float(x.dtype) for x in operands):  # neither repeated nor known
            return self._emit_syms(kind, [*map(_core, operands)], attrs)[0]
        result = _result_type(kind, operands, attrs)
        simpler = self._simplify(kind, operands, attrs, result)
        if simpler is not None:
            return simpler
        cores = [*map(_core, operands)]
        typed = {core.dtype for core in cores if not isinstance(core, Literal)}
        for index, (x, core) in enumerate(zip(operands, cores)):
            # A literal takes its dtype from the tensors beside it, so one of them has to have it.
            if isinstance(x, Sym) and x.dtype not in typed and not (typed and x.dtype == "f32"):
                cores[index] = Repeated(self, core, x.type.reshaped(())).value
                typed.add(x.dtype)
        return self._repeat(self._emit_syms(kind, cores, attrs)[0].value, result)

    def _simplify(
        self, kind: OpDef, operands: Sequence[Operand], attrs: dict[str, Any], result: TensorType
    ) -> Sym | None:
        """The result of an elementwise op, if known operands make the op needless."""
        known = [self.find_numbers(x) for x in operands]
        if not any(known):
            return None
        if all(known) and (folded := fold(kind, [*map(Elements, map(_type_of, operands), known)], attrs, result)):
            return self.table(folded.numbers, result.shape, result.dtype)
        kept = None
        if kind is where and len(known[0]) == 1:
            kept = operands[1 if known[0][0] else 2]
        elif (nothing := (_neutral_operand(kind, result.dtype),)) in known:
            kept = operands[0 if known[1] == nothing else 1]
        return kept.broadcast_to(result.shape) if isinstance(kept, Sym) and kept.dtype == result.dtype else None

    def _rearrange(self, kind: OpDef, x: Sym, result: TensorType, attrs: dict[str, Any]) -> Sym | None:
        core = _core(x)
        if isinstance(core, Literal) or kind is broadcast_to:
            return self._repeat(core, result)
        sizes = _align_shape(core.shape, x.ndim)
        if kind is transpose:
            axes = attrs.get("axes") or range(x.ndim)[::-1]
            moved = [dim for dim in axes if sizes[dim] != 1]
            if moved == sorted(moved):
                return self._repeat(self._reshape(core, tuple(sizes[dim] for dim in axes), lead=False), result)
            inner = self._emit_syms(transpose, [self._reshape(core, sizes)], attrs)[0]
            return self._repeat(inner.value, result)
        if kind is not reshape:
            return None
        if _drop_ones(x.shape) != _drop_ones(result.shape):
            return Sym(self, self._reshape(core if prod(sizes) == result.size else x.value, result.shape))
        kept = iter([size for size, length in zip(sizes, x.shape) if length != 1])
        sizes = tuple(1 if length == 1 else next(kept) for length in result.shape)
        return self._repeat(self._reshape(core, sizes, lead=False), result)

    def _reshape(self, value: Value, shape: Shape, lead: bool = True) -> Value:
        """Without `lead`, leading sizes of 1 may be left to broadcasting."""
        source = self.look_through(value, reshape)
        for candidate in (source, value):
            if (candidate.shape if lead else _align_shape(candidate.shape, len(shape))) == shape:
                return candidate
        return self._emit_syms(reshape, [source], {"shape": shape})[0].value

    def _fold_concat(self, xs: Sequence[Sym], result: TensorType) -> Sym | None:
        parts = [Elements(x.type, numbers) for x in xs if (numbers := self.elements(x)) is not None]
        folded = fold(concat, parts, {"axis": 0}, result) if len(parts) == len(xs) else None
        return self.table(folded.numbers, result.shape, result.dtype) if folded else None
