"""One use of an op on seeded operands, and how its results are compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ircli.ir import Builder, Input, Number, Op, Output, Program, TensorType, Value, dtypes
from ircli.ir.attrs import DTYPE, freeze
from ircli.runtime.arrays import Array, convert_array, is_float, magnitude, number_to_array, scale_of, storage_dtype
from ircli.runtime.backends import find_backend
from ircli.runtime.dispatch import choose_kernel, dtype_key
from ircli.runtime.interpreter import run_program
from ircli.runtime.kernels import Kernel
from ircli.verify.rules.uses import Use

Operand = Array | Number

# Both signs at several scales, and then the domains of logarithms, of inverse functions, and of log-probabilities.
_RANGES = ((-2, 2), (-30, 30), (-500, 500), (-0.01, 0.01), (0.1, 0.9), (1.1, 4), (-3, -0.1))
_TOLERANCE, _TOLERANCE_IN_F32 = 1e-6, 1e-4
_NEGLIGIBLE = 1e-13
_SMALL = 4


class Contradiction(Exception):
    """A rule says one thing, and the op computes another."""


class Trial:
    """`widen` computes floats in f64. `tolerance` is relative to a tensor's largest element.

    Raises whatever the op does on these operands, and a Contradiction if its results are not of their types.
    """

    def __init__(
        self, use: Use, operands: Sequence[Operand], widen: bool = True, tolerance: float | None = None
    ) -> None:
        self.use, self.op, self.widen = use, use.build(), widen
        self.operands = self.convert(operands)
        self.kernel: Kernel | None = choose_kernel(use.kind, dtype_key(self.op, widen), find_backend("numpy")).kernel
        self.results = self.evaluate(self.operands)
        # A kernel may round to f32 whatever it is given.
        floats = [y for y in self.results if is_float(y)]
        self.coarse = all(np.array_equal(y, y.astype(np.float32), equal_nan=True) for y in floats)
        self._is_small = all(magnitude(x) <= _SMALL for x in self.operands if isinstance(x, np.ndarray) and is_float(x))
        self.tolerance = tolerance or (_TOLERANCE_IN_F32 if self.coarse else _TOLERANCE)

    @property
    def shows_something(self) -> bool:
        return not all(map(np.size, self.operands)) or all(not y.size or np.isfinite(y).any() for y in self.results)

    def convert(self, operands: Sequence[Operand]) -> list[Operand]:
        """The operands in the dtypes that this trial computes in."""
        return [
            convert_array(np.asarray(x), storage_dtype(type_.dtype, self.widen)) if isinstance(type_, TensorType) else x
            for type_, x in zip(self.use.operands, operands)
        ]

    def apply(self, operands: Sequence[Operand], changes: Mapping[str, Any] | None = None) -> Op:
        """The op on other operands, and perhaps with other attributes."""
        types = (
            type_.reshaped(np.shape(x)) if isinstance(type_, TensorType) else type_
            for type_, x in zip(self.use.operands, operands)
        )
        return Use(self.use.kind, tuple(types), freeze({**self.use.attrs, **(changes or {})})).build()

    def evaluate(self, operands: Sequence[Operand], op: Op | None = None) -> list[Array]:
        """The results, by the kernel, or by the decomposition where there is none."""
        op = op or self.op
        results = self.by_decomposition(operands, op) if self.kernel is None else self._by_kernel(operands, op)
        if [y.shape for y in results] != [value.shape for value in op.results]:
            got, declared = ", ".join(str(list(y.shape)) for y in results), ", ".join(str(v.type) for v in op.results)
            raise Contradiction(f"{Use.of(op)} is declared to yield {declared}, but the result's shape is {got}")
        return [convert_array(y, storage_dtype(value.dtype, self.widen)) for y, value in zip(results, op.results)]

    def by_decomposition(self, operands: Sequence[Operand], op: Op) -> list[Array]:
        builder = Builder()
        op = Use.of(op).build(builder)
        builder.ops.clear()
        return self.run(builder, dict(zip(op.operands, operands)), builder.expand(op.kind, op.operands, op.attrs))

    def run(self, builder: Builder, given: Mapping[Value, Operand], wanted: Sequence[Value]) -> list[Array]:
        """The `wanted` values of what was built."""
        tensors = {value: x for value, x in given.items() if isinstance(x, np.ndarray)}
        program = Program(
            inputs=tuple(Input(value.name, value) for value in tensors),
            ops=tuple(builder.ops),
            outputs=tuple(Output(f"out{number}", value) for number, value in enumerate(wanted)),
        )
        results = run_program(program, {value.name: x for value, x in tensors.items()}, widen=self.widen)
        return [results[output.name] for output in program.outputs]

    def _by_kernel(self, operands: Sequence[Operand], op: Op) -> list[Array]:
        assert self.kernel is not None
        common = storage_dtype(dtypes.promote(*(value.dtype for value in op.results + op.operands)), self.widen)
        arrays = (
            x.copy()
            if isinstance(x, np.ndarray)
            else convert_array(number_to_array(x), common)
            if type(x) is float
            else number_to_array(x)
            for x in operands
        )
        attrs = {
            name: storage_dtype(value, self.widen) if value and op.kind.attrs[name].convert is DTYPE.convert else value
            for name, value in op.attrs.items()
        }
        results = self.kernel(*arrays, **attrs)
        return list(map(np.asarray, results if isinstance(results, list) else [results]))

    def compare(self, expected: Array, got: Array, message: str, terms: Sequence[Array] = ()) -> None:
        """Raises a Contradiction unless they agree wherever `expected` is finite.

        `message` has a place for each of the two numbers. `terms` are those that `got` was rounded among.
        """
        differs = np.isfinite(expected) & (got != expected)
        if is_float(expected):
            # From small operands, a huge element is the fill of a mask, and says nothing of the others.
            scale = scale_of if self._is_small else magnitude
            floor = self.tolerance / 100 if self.coarse else _NEGLIGIBLE
            allowed = self.tolerance * (np.abs(expected) + max(map(scale, (expected, *terms)))) + floor
            differs &= ~(np.abs(got - expected) <= allowed)
        if differs.any():
            place = tuple(map(int, np.argwhere(differs)[0]))
            numbers = message.format(got=f"{got[place].item():.9g}", expected=f"{expected[place].item():.9g}")
            raise Contradiction(f"on {self.use}, {numbers}" + (f" at {list(place)}" if place else ""))


def draws(use: Use, seed: int = 0) -> Iterator[list[Operand]]:
    """Seeded operands, one list for each range. Integers beside other tensors may be indices, into any dimension."""
    op, rng = use.build(), np.random.default_rng(seed)
    bound = min((size for value in op.operands + op.results for size in value.shape if size > 1), default=2)
    tensors = {x.bare for x in use.operands if isinstance(x, TensorType)}
    plain = {x.shape for x in tensors} == {value.shape for value in op.results} and len(tensors) == 1

    def draw(type_: TensorType, low: float, high: float) -> Array:
        if dtypes.is_float(type_.dtype):
            return np.asarray(rng.uniform(low, high, type_.shape))
        if type_.dtype == "bool":
            return np.asarray(rng.random(type_.shape) < 0.6)
        first, last = (-9 if low < 0 else 1, 10) if plain else (int(low > 1), min(bound, 100))
        return convert_array(np.asarray(rng.integers(first, last, type_.shape)), type_.dtype)

    for low, high in _RANGES:
        yield [draw(x, low, high) if isinstance(x, TensorType) else x for x in use.operands]
