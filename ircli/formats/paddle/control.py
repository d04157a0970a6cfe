"""Branches, loops, and the stacks on which Paddle keeps inner values for the backward pass.

A stack is mutable, and ircli's values are not. So each element of a stack's tuples is a variable, which is
threaded through the branches and loops that change it. Outside loops a stack is pushed at most once, and the
variable is the tensor itself.

Paddle gives an inner loop one stack for all its runs. So that a backward loop undoes just one run, each tuple of
the enclosing block takes along how many tuples that run has pushed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from ircli.formats.paddle.folding import tensor_of
from ircli.formats.paddle.parsing.dump import Declared, Record, Region
from ircli.formats.paddle.template import Slot, tensors
from ircli.formats.paddle.values import Values, only_operand
from ircli.ir import (
    Attrs,
    Block,
    Builder,
    IllFormed,
    Layout,
    Literal,
    Op,
    StackType,
    TensorType,
    Type,
    Value,
    with_layout,
)
from ircli.ir.rewriting.folding import Numbers
from ircli.ops.control import if_, stack_new, stack_pop, stack_push, while_
from ircli.ops.creation import full
from ircli.ops.elementwise import add, greater
from ircli.support.errors import InputError


class _Scope:
    """A block under conversion. `state` has the variables that it has changed, or carries as `args`."""

    def __init__(self, ops: list[Op], parent: _Scope | None = None, loops: bool = False) -> None:
        self.ops, self.parent, self.loops = ops, parent, loops
        self.state: dict[_Variable, Value] = {}
        self.args: dict[_Variable, Value] = {}

    def up_to(self, owner: _Scope) -> Iterator[_Scope]:
        scope: _Scope | None = self
        while scope is not None and scope is not owner:
            yield scope
            scope = scope.parent


class _Variable:
    """Starts as zeros, or as an empty stack, in the block that owns it."""

    def __init__(self, owner: _Scope, type_: Type, name: str) -> None:
        self.owner, self.type, self.name = owner, type_, name


_Saved = _Variable | tuple[TensorType, Numbers] | None  # a constant is not stacked, but made again


class _Stack:
    def __init__(self, owner: _Scope) -> None:
        self.owner = owner
        self.height: _Variable | None = None  # set by the push
        self.entries: list[_Saved | list[_Saved]] = []
        self.inner_heights: dict[_Variable, _Variable] = {}


def _keep_mesh_only(type_: Type) -> Type:
    """The type on its mesh, with the rest of the layout left to the passes."""
    layout = type_.tensors[0].layout
    return with_layout(type_, layout and Layout(layout.mesh))


class ControlFlow:
    def __init__(self, builder: Builder, values: Values, convert_all: Callable[[Sequence[Record]], None]) -> None:
        self.builder, self.values, self.convert_all = builder, values, convert_all
        self.scope = _Scope(builder.ops)
        self.stacks: dict[str | None, _Stack] = {}
        self.handlers: dict[str, Callable[[Record], Sequence[Slot]]] = {
            "if": self.branch,
            "while": self.loop,
            "cf.yield": self.stray_yield,
            "cf.stack_create": self.create,
            "cf.tuple_push": self.push,
            "cf.tuple_pop": self.pop,
            "cf.has_elements": self.has_elements,
        }

    @property
    def inside_block(self) -> bool:
        return self.scope.parent is not None

    def read(self, variable: _Variable, scope: _Scope) -> Value:
        if variable in scope.state:
            return scope.state[variable]
        if scope is variable.owner or scope.parent is None:
            scope.state[variable] = self.initial(variable, scope)
        elif scope.loops:
            scope.state[variable] = scope.args[variable] = self.builder.value(variable.type, variable.name)
        else:
            return self.read(variable, scope.parent)
        return scope.state[variable]

    def initial(self, variable: _Variable, scope: _Scope) -> Value:
        type_, names = variable.type, [self.builder.names.fresh(variable.name)]
        with self.builder.region() as ops:
            if isinstance(type_, TensorType):
                zeros = Attrs(shape=type_.shape, value=0, dtype=type_.dtype)
                (value,) = self.builder.emit(full, [], zeros, types=[type_], names=names)
            else:
                (value,) = self.builder.emit(stack_new, [], types=[type_], names=names)
        scope.ops += ops
        return value

    def block(self, region: Region, args: Sequence[Value] = (), loops: bool = False) -> tuple[_Scope, list[Value]]:
        """Converts a region, and returns what it yields."""
        builder, outer = self.builder, self.scope
        origin, stem = builder.origin, builder.stem
        ends = bool(region.ops) and region.ops[-1].name == "cf.yield"
        if len(region.args) != len(args):
            raise IllFormed(f"its block takes {len(region.args)} arguments, not {len(args)}")
        self.values.define(region.args, args)
        with builder.region() as ops:
            scope = self.scope = _Scope(ops, outer, loops)
            self.convert_all(region.ops[:-1] if ends else region.ops)
        self.scope, builder.origin, builder.stem = outer, origin, stem
        yields = list(map(self.values.tensor, region.ops[-1].operands)) if ends else []
        self.values.forget([*region.args, *(id_ for record in region.ops for id_ in record.results)])
        return scope, yields

    def stray_yield(self, record: Record) -> list[Slot]:
        raise IllFormed("stands where no block ends")

    def branch(self, record: Record) -> Sequence[Slot]:
        condition = self.values.tensor(only_operand(record))
        if len(record.regions) != 2:
            raise IllFormed("needs a block for each of its two branches")
        branches = [self.block(region) for region in record.regions]
        if any(len(yields) != len(record.results) for _, yields in branches):
            raise IllFormed(f"each branch must yield its {len(record.results)} results")
        changed = list(dict.fromkeys(v for scope, _ in branches for v in scope.state if v.owner is not scope))
        blocks = []
        for scope, yields in branches:
            state = [self.read(variable, scope) for variable in changed]
            blocks.append(Block(tuple(scope.ops), (*yields, *state)))
        types = [_keep_mesh_only(value.type) for value in blocks[0].yields]
        for index, declared in enumerate(record.types):
            if isinstance(declared, Declared) and declared.layout:
                types[index] = with_layout(types[index], Layout(declared.layout.mesh))
        names = self.names(record, changed)
        results = self.builder.emit(if_, [condition], types=types, names=names, regions=tuple(blocks))
        self.scope.state.update(zip(changed, results[len(record.results) :]))
        return results[: len(record.results)]

    def names(self, record: Record, variables: Iterable[_Variable]) -> list[str]:
        wanted = [*(f"{record.name}_{id_}" for id_ in record.results), *(variable.name for variable in variables)]
        return list(map(self.builder.names.fresh, wanted))

    def loop(self, record: Record) -> Sequence[Slot]:
        if len(record.regions) != 1 or not record.operands:
            raise IllFormed("needs a condition and one block")
        condition, *carried = map(self.values.tensor, record.operands)
        args = [
            self.builder.value(_keep_mesh_only(value.type), id_) for value, id_ in zip(carried, record.regions[0].args)
        ]
        scope, yields = self.block(record.regions[0], args, loops=True)
        if len(yields) != len(record.operands) or len(args) != len(carried):
            raise IllFormed(f"its block must take {len(carried)} values, and yield a condition and as many")
        carried += [self.read(variable, self.scope) for variable in scope.args]
        args += scope.args.values()
        body = Block(tuple(scope.ops), (*yields, *map(scope.state.__getitem__, scope.args)), tuple(args))
        types, names = [arg.type for arg in args], self.names(record, scope.args)
        results = self.builder.emit(while_, [condition, *carried], types=types, names=names, regions=(body,))
        count = len(record.operands) - 1
        self.scope.state.update(zip(scope.args, results[count:]))
        return results[:count]

    def create(self, record: Record) -> list[Slot]:
        self.stacks.update(dict.fromkeys(record.results, _Stack(self.scope)))
        return [None] * 3

    def stack(self, record: Record) -> _Stack:
        id_ = record.operands[0] if record.operands else None
        self.values.slot(id_)
        if id_ not in self.stacks:
            raise IllFormed("its first operand is not made by cf.stack_create")
        return self.stacks[id_]

    def push(self, record: Record) -> list[Slot]:
        stack, state = self.stack(record), self.scope.state
        if stack.height is not None:
            raise InputError("ircli reads stacks that are pushed in one place only")
        repeated = any(scope.loops for scope in self.scope.up_to(stack.owner))

        def stack_value(value: Value) -> _Variable:
            type_ = _keep_mesh_only(StackType(value.tensor) if repeated else value.type)
            variable = _Variable(stack.owner, type_, f"saved_{value.name}")
            if repeated:
                (value,) = self.builder.emit(stack_push, [self.read(variable, self.scope), value], types=[type_])
            state[variable] = value
            return variable

        def save(value: Value | None) -> _Saved:
            if value in self.values.known:
                return value.tensor, self.values.known[value]
            return None if value is None else stack_value(value)

        slots = list(map(self.values.slot, record.operands[1:]))
        stack.entries = [list(map(save, slot)) if isinstance(slot, tuple) else save(slot) for slot in slots]
        for height in dict.fromkeys(other.height for other in self.stacks.values()):
            if repeated and height is not None and height in state:
                stack.inner_heights[height] = stack_value(state[height])
                state[height] = self.initial(height, self.scope)
        layout = next((Layout(value.layout.mesh) for value in tensors(slots) if value.layout), None)
        stack.height = _Variable(stack.owner, TensorType((1,), "i64", layout), "height")
        self.count(stack.height, 1)
        return []

    def count(self, height: _Variable, step: int) -> None:
        operands = [self.read(height, self.scope), Literal(step)]
        (self.scope.state[height],) = self.builder.emit(add, operands, types=[height.type])

    def height(self, record: Record) -> _Variable:
        height = self.stack(record).height
        if height is None:
            raise IllFormed("reads a stack that nothing has been pushed on")
        return height

    def pop(self, record: Record) -> list[Slot]:
        stack = self.stack(record)
        self.count(self.height(record), -1)
        for height, saved in stack.inner_heights.items():
            self.scope.state[height] = self.top(saved)
        return [tuple(map(self.restore, e)) if isinstance(e, list) else self.restore(e) for e in stack.entries]

    def restore(self, saved: _Saved) -> Value | None:
        if saved is None:
            return None
        return self.top(saved) if isinstance(saved, _Variable) else self.constant(*saved)

    def top(self, variable: _Variable) -> Value:
        value = self.read(variable, self.scope)
        if isinstance(variable.type, StackType):
            types: list[Type] = [variable.type, variable.type.element]
            self.scope.state[variable], value = self.builder.emit(stack_pop, [value], types=types)
        return value

    def constant(self, type_: TensorType, numbers: Numbers) -> Value:
        self.builder.mesh = type_.layout.mesh if type_.layout else None
        value = tensor_of(self.builder, numbers, type_.shape, type_.dtype).value
        self.builder.mesh = None
        self.values.known[value] = numbers
        return value

    def has_elements(self, record: Record) -> Sequence[Slot]:
        height = self.read(self.height(record), self.scope)
        return self.builder.emit(greater, [height, Literal(0)], types=[TensorType((1,), "bool", height.layout)])
