"""Lowers one use of a Paddle op to a template of ircli ops, which serves for every equal use."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from ircli.formats.paddle.folding import Constant, fold_constants, tensor_of
from ircli.formats.paddle.meshes import fit_hint
from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, DumpType, Placement
from ircli.formats.paddle.process_groups import RankContext
from ircli.formats.paddle.registry import Argument, Built, Call, Rule
from ircli.formats.unsupported import Unsupported
from ircli.ir import Attrs, Builder, IllFormed, Layout, Literal, Op, Sym, Type, Value, VectorType, dtypes
from ircli.ir.rewriting.folding import Numbers
from ircli.ir.rewriting.rewriter import adopt_results, live_ops
from ircli.ops.control import assign_out_
from ircli.ops.elementwise import stop_gradient
from ircli.ops.shape import concat, split
from ircli.ops.structure import combine, unpack
from ircli.support.errors import InputError

Slot = Value | tuple[Value | None, ...] | None  # what a value of the dump has become: a tensor, a vector, or nothing


class Given(NamedTuple):
    """All that a lowering may know about one tensor."""

    type: Type
    numbers: Numbers | None


class Use(NamedTuple):
    """All that a lowering depends on. Each operand is a tensor, a vector of them, or absent.

    `copies` forbids passing an operand on as a result, since one of them is written later. `stops` ends the
    flow of gradients at the first result.
    """

    rule: Rule
    attrs: Attrs
    operands: tuple[Given | tuple[Given | None, ...] | None, ...]
    types: tuple[DumpType, ...]
    placement: Placement
    copies: bool
    stops: bool
    seed: int


class Template(NamedTuple):
    """`args` stand for the operands' tensors, in order. `known` has the elements of constant results."""

    args: list[Value]
    ops: Sequence[Op]
    results: list[Slot]
    known: dict[Value, Numbers]


def tensors(slots: Iterable[Slot]) -> Iterator[Value]:
    for slot in slots:
        if isinstance(slot, tuple):
            yield from filter(None, slot)
        elif slot is not None:
            yield slot


def lower(use: Use, context: RankContext | None) -> Template:
    return _Lowering(use, context).run()


class _Lowering:
    def __init__(self, use: Use, context: RankContext | None) -> None:
        self.use, self.context = use, context
        self.builder = Builder(rank=context.rank if context else None)
        self.builder.mesh = use.placement.mesh
        self.known: dict[Value, Numbers] = {}
        self.needs: dict[Value, Layout | None] = {}  # its keys are the arguments, in order
        self.renames: list[tuple[Value, Value]] = []
        self.hinted: set[Value] = set()
        needs = use.placement.needs if len(use.placement.needs) == len(use.operands) else ()
        self.operands = [self.argument(given, need or ()) for given, need in zip_longest(use.operands, needs)]

    def argument(self, given: Given | tuple[Given | None, ...] | None, needs: Sequence[Layout | None]) -> Argument:
        if given is None or isinstance(given, Given):
            return given and self.tensor(given, needs[0] if len(needs) == 1 else None)
        if None in given:
            raise IllFormed("an element of its vector is missing")
        hints = needs if len(needs) == len(given) else [None] * len(given)
        return [self.tensor(element, need) for element, need in zip(given, hints) if element]

    def tensor(self, given: Given, need: Layout | None) -> Sym:
        value = self.builder.value(given.type)
        self.needs[value] = fit_hint(need, value.tensor.ndim)
        if given.numbers is None:
            return Sym(self.builder, value)
        self.known[value] = given.numbers
        return Constant(self.builder, value, given.numbers)

    def run(self) -> Template:
        use, builder = self.use, self.builder
        built = self.build()
        if len(built) != len(use.types):
            raise IllFormed(f"has {len(built)} results, not {len(use.types)}")
        self.operands += [None] * (len(use.rule.operands) - len(self.operands))
        fold_constants(builder.ops, self.known)
        if use.stops and isinstance(built[0], Sym) and dtypes.is_float(built[0].dtype) and self.varies(built[0]):
            built[0] = stop_gradient(built[0])
        results = [self.result(index, *pair) for index, pair in enumerate(zip(built, use.types))]
        builder.ops = adopt_results(
            builder.ops, [old for old, _ in self.renames], [new for _, new in self.renames], builder
        )
        for index, operand in use.rule.writes.items():
            value, target = results[index], self.operands[operand]
            if isinstance(value, Value) and isinstance(target, Sym):
                results[index] = self.write(value, target.value)
            elif isinstance(value, tuple) and isinstance(target, list):
                results[index] = tuple(new and self.write(new, old.value) for new, old in zip(value, target))
        ops = self.needed_ops(results)
        if any(isinstance(slot, list) for slot in (*self.operands, *built)):
            ops = [part for op in ops for part in self.with_vectors(op)]
        known = {value: self.known[value] for value in tensors(results) if value in self.known}
        return Template(list(self.needs), ops, results, known)

    def needed_ops(self, results: list[Slot]) -> list[Op]:
        live = set(tensors(results))
        ops = [self.with_needs(op) for op in live_ops(self.builder.ops, live)]
        live -= {*self.needs, *(value for op in ops for value in op.results)}
        if not all(isinstance(value, Literal) for value in live):
            raise Unsupported("with operands from which ircli cannot compute the gradient")
        return ops

    def build(self) -> list[Built]:
        """An op whose results are all empty need not fit its operands: Paddle's kernels then return at once."""
        use, builder = self.use, self.builder
        try:
            return use.rule.apply(Call(builder, self.operands, use.attrs, use.types, use.seed, self.context))
        except (InputError, Unsupported):
            empty = [each for each in use.types if isinstance(each, Declared) and 0 in each.shape and not each.dynamic]
            if not empty or len(empty) < len(use.types) - use.types.count(None) or use.rule.writes:
                raise
        builder.ops = []
        return [tensor_of(builder, (), each.shape, each.dtype) if each in empty else None for each in use.types]

    def varies(self, x: Sym) -> bool:
        """Whether x depends on an operand that is no constant."""
        live = {x.value}
        live_ops(self.builder.ops, live)
        return not live.isdisjoint(self.needs.keys() - self.known.keys())

    def result(self, index: int, built: Built, declared: DumpType) -> Slot:
        writes, copies = self.use.rule.writes, self.use.copies
        if index in writes and isinstance(built, Sym):
            if built is self.operands[writes[index]]:
                return built.value
            declared, copies = declared or Declared(built.shape, built.dtype), False
            if isinstance(declared, Declared) and built.dtype in dtypes.HALVES and declared.dtype == "f32":
                declared = declared._replace(dtype=built.dtype)  # `momentum_` states its master weight's dtype
        if built is None or declared is None:
            return None
        if isinstance(built, Sym):
            return self.lay_out(built.value, declared, copies)
        if not isinstance(declared, DeclaredVector) or len(declared.elements) != len(built):
            raise IllFormed(f"yields a vector of {len(built)} tensors, but the dump says otherwise")
        pairs = zip(built, declared.elements)
        return tuple(self.lay_out(x.value, type_, copies) if x and type_ else None for x, type_ in pairs)

    def lay_out(self, value: Value, declared: Declared | DeclaredVector, copies: bool) -> Value:
        """The value that stands for a result, in the layout that the dump hints at."""
        if not isinstance(declared, Declared) or not declared.fits(value.shape) or declared.dtype != value.dtype:
            said = declared if isinstance(declared, Declared) else "vector"
            hint = "do the sizes of the inputs fit those that the program was exported for?"
            raise IllFormed(
                f"yields a {value.type.bare}, but the dump says it is a {said}", hint=None if self.context else hint
            )
        numbers = self.known.get(value)
        if numbers is not None:
            value = tensor_of(self.builder, numbers, value.shape, value.dtype).value
        elif value in self.needs and not copies and declared.layout in (None, value.layout):
            return value
        result = self.builder.value(value.tensor.laid_out(declared.layout))
        self.renames.append((value, result))
        if numbers is not None:
            self.known[result] = numbers
        if declared.layout:
            self.hinted.add(result)
        return result

    def write(self, value: Value, target: Value) -> Value:
        if value is target:
            return value
        if value.type.bare is not target.type.bare:
            hint = "are the two sharded differently over the ranks? Then a reshard is missing before this op"
            raise IllFormed(
                f"writes a {value.type.bare} into a {target.type.bare}", hint=hint if self.context else None
            )
        (result,) = self.builder.emit(assign_out_, [value, target], types=[value.type])
        if result.layout:
            self.hinted.add(result)
        return result

    def with_needs(self, op: Op) -> Op:
        """Having `needs` is what marks the layouts of an op's results as hints."""
        return op if self.hinted.isdisjoint(op.results) else op.replace(needs=tuple(map(self.needs.get, op.operands)))

    def with_vectors(self, op: Op) -> list[Op]:
        """The op as Paddle has it, reading or yielding one vector."""
        if op.kind is not concat and op.kind is not split:
            return [op]
        elements = op.operands if op.kind is concat else op.results
        vector = (self.builder.value(VectorType(tuple(value.tensor for value in elements))),)
        if op.kind is concat:
            return [Op(combine, elements, vector, Attrs(), op.origin), op.replace(operands=vector)]
        return [op.replace(results=vector), Op(unpack, vector, elements, Attrs(), op.origin)]
