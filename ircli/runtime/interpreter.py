"""Runs one program op by op. An op that communicates is handed to the caller."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ircli.comm.async_ops import body_of
from ircli.comm.matching import Run
from ircli.ir import Block, Literal, Op, OpDef, Program, TensorType, Type, Value, VectorType, dtypes, trace
from ircli.ir.attrs import DTYPE, NUMBER, NUMBERS
from ircli.ir.op_rules import types_of
from ircli.ir.ports import Result
from ircli.ir.rewriting.uses import last_uses
from ircli.ops.control import if_, while_
from ircli.ops.elementwise import literal_dtype
from ircli.runtime.arrays import Array, number_to_array, storage_dtype
from ircli.runtime.backends import Backend, Tensor, find_backend
from ircli.runtime.dispatch import choose_kernel, dtype_key, to_host
from ircli.runtime.inputs.bindings import bind_inputs, name_results
from ircli.runtime.kernels import Kernel
from ircli.support.errors import InputError, IrcliError
from ircli.support.limits import MAX_ITERATIONS
from ircli.support.plugin_faults import wrong_result

Scope = dict[Value, Any]  # a tensor of the backend, a list of them for a vector, or a stack


class _Call(NamedTuple):
    """A kernel, ready for one combination of types and attributes."""

    kernel: Kernel
    attrs: Mapping[str, Any]
    literals: Mapping[int, str]  # the dtype that each weak float operand takes on


class Interpreter:
    """`widen` computes all floats in f64. `watch` is told of each op before it runs."""

    def __init__(
        self,
        widen: bool = False,
        max_iterations: int = MAX_ITERATIONS,
        backend: Backend | None = None,
        watch: Callable[[Op], None] = lambda op: None,
    ) -> None:
        self.backend = backend or find_backend("numpy")
        self.watch = watch
        self.widen = widen
        self.max_iterations = max_iterations
        self._plans: dict[object, _Call | Block] = {}
        self._last_uses: dict[Block, list[list[Value]]] = {}

    def evaluate(self, program: Program, tensors: Mapping[str, Array]) -> dict[Result, Array]:
        """The results of a whole program, from the tensors that `bind_inputs` gives."""
        if program.rank is not None:
            raise InputError(f"{program.name} is the program of one rank", hint="run it with the other ranks'")
        run = self.start(program, [tensors[entry.name] for entry in program.inputs])
        try:
            with np.errstate(all="ignore"):
                op, _ = next(run)
        except StopIteration as stop:
            return {Result(output.name, output.update): x for output, x in zip(program.outputs, stop.value)}
        raise InputError(f"{op.kind.name} belongs in a rank program", op.location)

    def start(self, program: Program, inputs: Sequence[Array]) -> Run[Tensor]:
        """Takes arrays and returns arrays. In between it yields, and is sent, the backend's tensors."""
        body = body_of(program)
        outputs = yield from self._run_block(body, list(map(self.backend.upload, inputs)), {})
        return to_host(self.backend, outputs, types_of(body.yields), self.widen)

    def _run_block(self, block: Block, args: Sequence[Any], scope: Scope) -> Run[Any]:
        if block not in self._last_uses:
            self._last_uses[block] = last_uses(block)
        outer = len(scope)
        scope.update(zip(block.args, args, strict=True))
        for op, dying in zip(block.ops, self._last_uses[block]):
            self.watch(op)
            try:
                _store(op, (yield from self.run_op(op, self._load(op.operands, scope), scope)), scope)
            except IrcliError as error:
                raise error.at(op.location) from None
            for value in dying:
                del scope[value]
        yielded = self._load(block.yields, scope)
        while len(scope) > outer:  # the block's own values came last
            scope.popitem()
        return yielded

    def run_op(self, op: Op, operands: list[Any], scope: Scope) -> Run[Any]:
        kind = op.kind
        if kind is if_:
            return (yield from self._run_block(op.regions[0 if self._is_true(operands[0]) else 1], (), scope))
        if kind is while_:
            return (yield from self._run_loop(op, operands, scope))
        types = types_of(op.results)
        if kind.communicates:
            results = yield op, operands
        elif kind.forwards or kind.is_reshard:
            results = operands
        else:
            key = (kind, types_of(op.operands), op.attrs, types)
            if key not in self._plans:
                self._plans[key] = self._plan(op)
            plan = self._plans[key]
            if isinstance(plan, Block):
                results = yield from self._run_block(plan, operands, {})
            else:
                results = self._call(plan, operands)
        return [self._deliver(kind, result, type_) for result, type_ in zip(results, types, strict=True)]

    def _run_loop(self, op: Op, operands: list[Any], scope: Scope) -> Run[Any]:
        condition, *carried = operands
        for _ in range(self.max_iterations + 1):
            if not self._is_true(condition):
                return carried
            condition, *carried = yield from self._run_block(op.regions[0], carried, scope)
        raise InputError(f"the loop has not ended after {self.max_iterations} iterations")

    def _is_true(self, condition: Tensor) -> bool:
        return bool(self.backend.download(condition).item())

    def _plan(self, op: Op) -> _Call | Block:
        kind, attrs, operands, dtype = op.kind, op.attrs, types_of(op.operands), dtype_key(op, self.widen)
        kernel, borrowed = choose_kernel(kind, dtype, self.backend)
        if kernel is None:
            return trace(kind, operands, attrs)
        places = [place for place, type_ in enumerate(operands) if type_.tensors[0].dtype == "float"]
        literals = dict.fromkeys(places, literal_dtype(op)) if places else {}
        held = _widen_attrs(op) if self.widen else attrs
        return _Call(partial(self._run_on_host, kernel, operands) if borrowed else kernel, held, literals)

    def _call(self, call: _Call, operands: list[Any]) -> list[Any]:
        for place, dtype in call.literals.items():
            if self.widen:
                operands[place] = np.asarray(dtypes.constant_value(operands[place].item(), dtype), np.float64)
            else:
                operands[place] = self.backend.cast(operands[place], dtype)
        return _as_list(call.kernel(*operands, **call.attrs))

    def _run_on_host(self, kernel: Kernel, types: Sequence[Type], /, *operands: Tensor, **attrs: Any) -> list[Tensor]:
        results = _as_list(kernel(*to_host(self.backend, operands, types, self.widen), **attrs))
        return [self.backend.upload(np.asarray(result)) for result in results]

    def _deliver(self, kind: OpDef, result: Any, type_: Type) -> Any:
        if not isinstance(type_, TensorType):
            return result
        tensor = self.backend.cast(result, storage_dtype(type_.dtype, self.widen))
        if tuple(tensor.shape) != type_.shape:
            kernel = choose_kernel(kind, storage_dtype(type_.dtype, self.widen), self.backend).kernel
            raise wrong_result(kernel, f"the kernel of {kind.name} gave the shape {list(tensor.shape)} for a {type_}")
        return tensor

    def _load(self, values: Sequence[Value], scope: Scope) -> list[Any]:
        """What the values hold, with each vector replaced by its elements."""
        loaded = []
        for value in values:
            if isinstance(value, Literal):
                loaded.append(self.backend.upload(number_to_array(value.number)))
            elif type(value.type) is VectorType:
                loaded += scope[value]
            else:
                loaded.append(scope[value])
        return loaded


def _widen_attrs(op: Op) -> Mapping[str, Any]:
    """The attributes with which a kernel computes in f64, from constants that have the values of their dtype."""
    dtype = dtype_key(op)
    if not op.operands and dtype in dtypes.HALVES:
        return op.attrs
    attrs = dict(op.attrs)
    for name, value in op.attrs.items():
        convert = op.kind.attrs[name].convert
        if convert is DTYPE.convert and value:
            attrs[name] = storage_dtype(value, widen=True)
        elif convert is NUMBER.convert and value and dtypes.is_float(dtype):
            attrs[name] = dtypes.constant_value(value, dtype)
        elif convert is NUMBERS.convert and value and dtypes.is_float(dtype):
            attrs[name] = tuple(dtypes.constant_value(number, dtype) for number in value)
    return attrs


def _as_list(results: Any) -> list[Any]:
    return results if isinstance(results, list) else [results]


def _store(op: Op, results: list[Any], scope: Scope) -> None:
    flat = iter(results)
    for value in op.results:
        scope[value] = list(islice(flat, len(value.type.tensors))) if type(value.type) is VectorType else next(flat)
    if op.kind.writes is not None:
        scope[op.operands[op.kind.writes]] = results[0]


def run_program(
    program: Program, inputs: Mapping[str, Array], *, widen: bool = False, max_iterations: int = MAX_ITERATIONS
) -> dict[str, Array]:
    """Runs a whole program on one device, and gives its outputs and updates by their outside names."""
    results = Interpreter(widen, max_iterations).evaluate(program, bind_inputs([program], inputs, widen))
    return name_results([program], results)
