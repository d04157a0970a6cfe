"""Makes a checked `Program` of a draft: looks up names and ops, infers types, and locates every error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ircli.formats.dropout_masks import DROPOUTS, assign_seeds
from ircli.formats.native import stands_for
from ircli.formats.native.attrs import normalize_attrs
from ircli.formats.native.draft import (
    PLAN_KEYS,
    UNWRITTEN,
    InputDraft,
    OpDraft,
    OutputDraft,
    ProgramDraft,
    Reference,
    RegionDraft,
    TensorDraft,
    VectorDraft,
)
from ircli.formats.native.port_order import input_order, output_order
from ircli.formats.native.sizes import Sizes, restore_names
from ircli.formats.native.types import Annotations
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.plan.schema import check_keys, drop_nulls
from ircli.ir import (
    REDUCTIONS,
    Attrs,
    Block,
    Builder,
    IllFormed,
    Input,
    Layout,
    Literal,
    Names,
    Op,
    OpDef,
    Output,
    Program,
    Shard,
    TensorType,
    Type,
    Value,
    VectorType,
    dtypes,
    lookup,
)
from ircli.ir.attrs import RANKS
from ircli.ir.builder import infer
from ircli.ir.op_rules import types_of
from ircli.ir.plan import Plan
from ircli.ir.well_formed import check_interface, check_needs
from ircli.ops.creation import full
from ircli.support.documents.located import Table, as_count, as_counts, as_name
from ircli.support.documents.scalars import parse_number
from ircli.support.errors import InputError, Location, suggest
from ircli.support.limits import MAX_RANKS
from ircli.support.text import format_count

# An op's attributes, result types and needs.
_Signature = tuple[Attrs, Sequence[Type], tuple[Layout | None, ...] | None]


class IllFormedRank(IllFormed):
    """An ill-formed rank program. That is a failed check, not bad input."""

    exit_code = 1
    rank: int


def assemble(draft: ProgramDraft, file: str, options: ReadOptions) -> Program:
    """The program that a draft states. Its plan is not applied yet, and may be incomplete."""
    rank, world = _rank_and_world(draft.header)
    if rank is None:
        program = _program(draft, file, options, None, world)
        if draft.open_end and not any(op.kind.effects for op in program.walk()):
            hint = "is the file cut short? If not, name the results, as in `outputs: [y]`"
            raise InputError("this program has no `outputs`", Location(file), hint)
        return program
    try:
        return _program(draft, file, NO_OPTIONS, rank, world)  # nothing in a rank program can be resized
    except IllFormed as error:
        fault = IllFormedRank(error.message, error.location, error.hint)
        fault.rank = rank
        raise fault from None


def _program(draft: ProgramDraft, file: str, options: ReadOptions, rank: int | None, world: int) -> Program:
    header = draft.header
    sizes = Sizes(header.table("dims", "{batch: 8}"), draft.inputs, options, Location(file))
    assembler = _Assembler(draft, Annotations(header, options.mesh, sizes), rank)
    inputs, ops = tuple(map(assembler.input, draft.inputs)), assembler.ops(draft.ops)
    outputs = tuple(map(assembler.output, draft.outputs))
    program = Program(
        name="main" if header.get("name") is None else as_name(header["name"], "`name`", header.where("name")),
        inputs=inputs,
        ops=(*ops, *assembler.numbers.ops),
        outputs=outputs,
        mesh=assembler.annotations.mesh,
        dims=sizes.dims,
        plan=_read_plan(header),
        rank=rank,
        world=world,
        groups=assembler.groups,
        source=file,
        stands_for=stands_for.read_axes(header, rank, world),
    )
    check_interface(program)  # while inputs and outputs still have their lines in this file
    program = program.replace(
        inputs=tuple(x._replace(location=d.origin.location) for x, d in zip(program.inputs, draft.inputs)),
        outputs=tuple(x._replace(location=d.origin.location) for x, d in zip(program.outputs, draft.outputs)),
    )
    if rank is None:
        program = assign_seeds(program, assembler.seedless)
    if draft.standings is None:
        return program
    return program.replace(
        inputs=tuple(program.inputs[index] for index in input_order(program, draft.standings[0])),
        outputs=tuple(program.outputs[index] for index in output_order(program, draft.standings[1])),
    )


def _read_plan(header: Table) -> Plan:
    written = Table(header.location)
    for key in PLAN_KEYS:
        written.put(key, header.get(key), header.where(key))
    return Plan.of(drop_nulls(check_keys(written, header.location)))


def _rank_and_world(header: Table) -> tuple[int | None, int]:
    rank = None if header.get("rank") is None else as_count(header["rank"], "`rank`", header.where("rank"))
    if rank is None and header.get("world") is None:
        return None, 1
    world = as_count(header.require("world", "a rank program", "8"), "`world`", header.where("world"), least=1)
    if world > MAX_RANKS:
        raise InputError(f"a world of {world} ranks is beyond the limit of {MAX_RANKS}", header.where("world"))
    if rank is not None and rank >= world:
        hint = f"ranks run from 0 to {world - 1}"
        raise InputError(f"rank {rank} is outside a world of {world}", header.where("rank"), hint)
    return rank, world


def _groups(listed: Table) -> dict[str, tuple[int, ...]]:
    return {
        as_name(name, "a key of `groups`", listed.where(name)): as_counts(ranks, f"group {name}", listed.where(name))
        for name, ranks in listed.items()
    }


class _Assembler:
    def __init__(self, draft: ProgramDraft, annotations: Annotations, rank: int | None) -> None:
        self.draft = draft
        self.annotations = annotations
        self.sizes = annotations.sizes
        self.rank = rank
        self.groups = _groups(draft.header.table("groups", "{tp: [0, 1]}"))
        self.names = Names(draft.names())
        self.numbers = Builder(self.names)  # makes tensors of the numbers that stand as outputs
        self.visible: dict[str, Value] = {}  # in order of definition, so leaving a region pops its names
        self.defined: dict[str, Location | None] = {}
        self.making: Sequence[str] = ()
        self.signatures: dict[object, _Signature] = {}
        self.seedless: set[Op] = set()

    # Names

    def define(self, name: str, type_: Type, location: Location | None) -> Value:
        """A visible value. One whose name has served in a region that has ended is renamed."""
        if name in self.visible:
            first = self.defined[name]
            hint = f"it is first defined on line {first.line if first else 0}; values do not change, so use a new name"
            raise IllFormed(f"{name!r} is defined twice", location, hint)
        value = self.visible[name] = Value(self.names.fresh(name) if name in self.defined else name, type_)
        self.defined[name] = location
        return value

    def read(self, reference: Reference) -> Value:
        if not isinstance(reference, str):
            return Literal(reference)
        if reference not in self.visible:
            raise IllFormed(f"{reference!r} is not defined", hint=self.why_undefined(reference))
        return self.visible[reference]

    def why_undefined(self, name: str) -> str:
        if name in self.defined:
            return "it is defined inside a region; `yield` it to use it outside"
        if name in self.making:
            return "an op cannot read its own result; give the result another name"
        if name in self.draft.names():
            return "it is defined later; move that op before this one"
        if name in self.sizes.dims:
            return "a named size is no value; make a tensor of it with `full`"
        if name.lstrip("+-").lower() in ("inf", "nan", "infinity"):
            return "YAML writes these numbers .inf, -.inf and .nan"
        if parse_number(name) is not name:
            return "an operand in quotes is a name; write a number with digits alone"
        return suggest(name, list(self.visible)[-2000:])

    # Inputs and outputs

    def input(self, draft: InputDraft) -> Input:
        written, location = draft.type, draft.origin.place
        if not isinstance(written, TensorDraft) or written.shape is None:
            raise IllFormed(f"input {draft.value!r} must be a tensor with a shape", location, "write its shape")
        try:
            shape = self.sizes.input_shape(draft, written.shape)
            type_ = self.annotations.tensor(written._replace(shape=shape), None)
        except InputError as error:
            raise error.at(location) from None
        dims = tuple(size if isinstance(size, str) else None for size in written.shape)
        return Input(
            name=draft.name,
            value=self.define(draft.value, type_, location),
            param=draft.param,
            stop_gradient=draft.stop_gradient,
            init=draft.init,
            aliases=draft.aliases,
            dims=() if dims.count(None) == len(dims) else dims,
            shard=_check_shard(draft.shard, location),
            location=location,
        )

    def output(self, draft: OutputDraft) -> Output:
        try:
            value = self.read(draft.value)
            found = TensorType(value.shape, dtypes.concrete(value.dtype))
            if isinstance(value, Literal):
                self.numbers.origin, self.numbers.stem = draft.origin, draft.name
                value = self.numbers.call(full, shape=(), value=value.number, dtype=found.dtype).value
            declared = self.annotations.type(draft.type, found)
            if declared.bare is not found:
                raise IllFormed(f"output {draft.name!r} is a {found}, but is declared as a {declared.bare}")
        except IllFormed as error:
            raise error.at(draft.origin.place) from None
        shard = _check_shard(draft.shard, draft.origin.place)
        return Output(draft.name, value, declared.tensors[0].layout, draft.update, shard, draft.origin.place)

    # Ops

    def ops(self, drafts: Sequence[OpDraft]) -> tuple[Op, ...]:
        ops = []
        for draft in drafts:
            try:
                ops.append(self.op(draft))
            except IllFormed as error:
                raise error.at(draft.origin.place) from None
        return tuple(ops)

    def op(self, draft: OpDraft) -> Op:
        if self.sizes.resized and (draft.origin.reason or draft.origin.phase != "forward"):
            # Such an op may hold a number that came from a size, such as the count that a mean divides by.
            message = "a pass made this op for the sizes that the file states, so they cannot be changed"
            raise InputError(message, draft.origin.place, "resize the program that the passes started from")
        kind, self.making = lookup(draft.kind), draft.names
        operands = tuple([self.read(reference) for reference in draft.operands])
        regions = self.regions(kind, draft, operands) if kind.regions or draft.regions else ()
        # All but the names is the same from layer to layer, so it is worked out once.
        key = (kind, draft.attrs, draft.types, draft.needs, len(draft.names), *[value.type for value in operands])
        signature = None if regions else self.signatures.get(key)
        if signature is None:
            signature = self.signatures[key] = self.signature(kind, draft, operands, regions)
        attrs, types, needs = signature
        if draft.names:
            location = draft.origin.place
            results = tuple([self.define(name, type_, location) for name, type_ in zip(draft.names, types)])
        else:
            results = tuple([Value(self.names.fresh(kind.name.strip("_")), type_) for type_ in types])
        op = Op(kind, operands, results, attrs, draft.origin, regions, needs)
        if kind in DROPOUTS and draft.attrs.get("seed") is None:
            self.seedless.add(op)
        return op

    def signature(
        self, kind: OpDef, draft: OpDraft, operands: tuple[Value, ...], regions: tuple[Block, ...]
    ) -> _Signature:
        flat = types_of(operands)
        ndim = flat[0].tensors[0].ndim if flat else 0
        written = normalize_attrs(kind, draft.attrs, ndim)
        named = self.sizes.named_attrs(kind, written, ndim)
        given = Attrs(written | named | self.named_groups(kind, written))
        if kind.result_check:
            declared = [self.annotations.type(each) for each in draft.types]
        else:
            inferred = _pack_vectors(kind, draft, infer(kind, operands, given, None, regions, self.rank)[1])
            declared = list(map(self.annotations.type, draft.types or [UNWRITTEN] * len(inferred), inferred))
        attrs, _ = infer(kind, operands, given, declared, regions, self.rank)
        if draft.names and len(draft.names) != len(declared):
            raise _count_error(kind, len(declared), len(draft.names), "name")
        needs = None if draft.needs is None else tuple(map(self.annotations.layout, draft.needs))
        check_needs(Op(kind, operands, (), attrs, draft.origin, regions, needs))
        return restore_names(attrs, named) if named else attrs, declared, needs

    def named_groups(self, kind: OpDef, attrs: Attrs) -> dict[str, Any]:
        found = {}
        for key, name in attrs.items():
            if isinstance(name, str) and key in kind.attrs and kind.attrs[key].convert is RANKS.convert:
                if name not in self.groups:
                    hint = suggest(name, self.groups) if self.groups else "declare it, or give the list of ranks"
                    raise IllFormed(f"unknown group {name!r}", hint=hint)
                found[key] = self.groups[name]
        return found

    def regions(self, kind: OpDef, draft: OpDraft, operands: Sequence[Value]) -> tuple[Block, ...]:
        """The op's regions, in its own order. One that is not written is empty."""
        blocks = {}
        for region in draft.regions:
            if region.name not in kind.regions:
                raise IllFormed(f"{kind.name} has no region {region.name!r}", hint=suggest(region.name, kind.regions))
            if region.name in blocks:
                raise IllFormed(f"the region {region.name!r} is given twice", hint="keep one")
            blocks[region.name] = self.block(region, types_of(operands), draft.origin.place)
        return tuple(blocks.get(name, Block()) for name in kind.regions)

    def block(self, draft: RegionDraft, operands: Sequence[Type], location: Location | None) -> Block:
        """A region's arguments stand for the op's last operands. A function has none, so its types are written."""
        standing: Sequence[Type | None] = operands or [None] * len(draft.args)
        outer, spare = len(self.visible), len(standing) - len(draft.args)
        if spare < 0:
            message = f"the region {draft.name!r} has {len(draft.args)} arguments, more than the op has operands"
            raise IllFormed(message, hint="give one argument per carried value")
        args = tuple(
            self.define(name, self.annotations.type(written, carried), location)
            for (name, written), carried in zip(draft.args, standing[spare:])
        )
        ops = self.ops(draft.ops)
        try:
            yields = tuple(map(self.read, draft.yields))
        except IllFormed as error:
            raise error.at(draft.yielded_at) from None
        while len(self.visible) > outer:
            self.visible.popitem()
        return Block(ops, yields, args)


def _check_shard(shard: Shard | None, location: Location | None) -> Shard | None:
    kinds = [term.reduce for term in shard.pending] if shard else []
    for kind in kinds:
        if kind not in REDUCTIONS:
            raise IllFormed(f"unknown reduction {kind!r}", location, suggest(kind, REDUCTIONS))
        if kinds.count(kind) > 1:
            raise IllFormed(f"a shard is a term of two reductions by {kind}", location, "count their terms as one")
    return shard


def _pack_vectors(kind: OpDef, draft: OpDraft, flat: Sequence[Type]) -> Sequence[Type]:
    """An op's flat result types, packed into the vectors that its names and written types ask for."""
    widths = [len(written.tensors) if isinstance(written, VectorDraft) else 1 for written in draft.types]
    count = len(draft.names) or len(widths) or len(flat)
    if widths and len(widths) != count:
        raise _count_error(kind, count, len(widths), "type")
    if kind.variadic_results and not kind.regions and count == 1 != len(flat):
        return [_vector(flat)]
    if (sum(widths) if widths else count) != len(flat):
        raise _count_error(kind, len(flat), sum(widths) or count, "name" if draft.names else "type")
    grouped, start = [], 0
    for written, width in zip(draft.types, widths):
        grouped.append(_vector(flat[start : start + width]) if isinstance(written, VectorDraft) else flat[start])
        start += width
    return grouped or flat


def _vector(types: Sequence[Type]) -> VectorType:
    return VectorType(tuple(type_.tensors[0] for type_ in types))


def _count_error(kind: OpDef, results: int, given: int, what: str) -> IllFormed:
    message = f"{kind.name} has {format_count(results, 'result')} here, not {given}"
    return IllFormed(message, hint=f"give one {what} per result")
