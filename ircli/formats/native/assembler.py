"""Makes a checked `Program` of a draft: looks up names and ops, expands modules, and locates every error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

from ircli.formats.dropout_masks import DROPOUTS, assign_seeds
from ircli.formats.native import stands_for
from ircli.formats.native.draft import (
    PLAN_KEYS,
    InputDraft,
    ModuleDraft,
    OpDraft,
    OutputDraft,
    ProgramDraft,
    Reference,
    RegionDraft,
    Statement,
    TensorDraft,
    UseDraft,
    written_names,
)
from ircli.formats.native.modules import check_modules
from ircli.formats.native.port_order import Standing, input_order, output_order
from ircli.formats.native.scope import Scope
from ircli.formats.native.signatures import Signatures
from ircli.formats.native.sizes import Sizes
from ircli.formats.native.types import Annotations
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.plan.schema import check_keys, drop_nulls
from ircli.ir import (
    REDUCTIONS,
    REGISTRY,
    Block,
    Builder,
    IllFormed,
    Input,
    Literal,
    Names,
    Op,
    OpDef,
    Origin,
    Output,
    Program,
    Shard,
    TensorType,
    Type,
    Value,
    dtypes,
    lookup,
)
from ircli.ir.op_rules import types_of
from ircli.ir.plan import Plan
from ircli.ir.well_formed import check_interface
from ircli.ops.creation import full
from ircli.ops.scheduling import function
from ircli.support.documents.located import Table, as_count, as_counts, as_name
from ircli.support.errors import IllFormedRank, InputError, Location, suggest
from ircli.support.limits import MAX_RANKS
from ircli.support.text import format_count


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
    check_modules(draft, sizes)
    assembler = _Assembler(draft, Annotations(header, options.mesh, sizes), rank)
    for entry in draft.inputs:
        assembler.add_input(entry)
    ops = assembler.block_ops(draft.ops)
    outputs = tuple(map(assembler.output, draft.outputs))
    program = Program(
        name="main" if header.get("name") is None else as_name(header["name"], "`name`", header.where("name")),
        inputs=tuple(entry for entry, _ in assembler.inputs),
        ops=(*ops, *assembler.numbers.ops),
        outputs=outputs,
        mesh=assembler.annotations.mesh,
        dims=sizes.dims,
        settled_dims=frozenset(sizes.settled),
        plan=_read_plan(header),
        rank=rank,
        world=world,
        groups=assembler.groups,
        source=file,
        stands_for=stands_for.read_axes(header, rank, world),
    )
    check_interface(program)  # while inputs and outputs still have their lines in this file
    program = program.replace(
        inputs=tuple(x._replace(location=origin.location) for x, origin in assembler.inputs),
        outputs=tuple(x._replace(location=d.origin.location) for x, d in zip(program.outputs, draft.outputs)),
    )
    if rank is None:
        program = assign_seeds(program, assembler.seedless)
    if draft.standings is None:
        return program
    of_modules = [Standing(listed=False)] * (len(program.inputs) - len(draft.inputs))
    return program.replace(
        inputs=tuple(program.inputs[index] for index in input_order(program, [*draft.standings[0], *of_modules])),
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
        self.modules = draft.modules
        self.annotations = annotations
        self.sizes = annotations.sizes
        self.groups = _groups(draft.header.table("groups", "{tp: [0, 1]}"))
        self.names = Names(chain((entry.value for entry in draft.inputs), written_names(draft.ops)))
        self.numbers = Builder(self.names)  # makes tensors of the numbers that stand as outputs
        self.scope = Scope(self.names, self.sizes.dims, draft.ops, "", {})
        self.inputs: list[tuple[Input, Origin]] = []
        self.outside_names = {name: entry.origin for entry in draft.inputs for name in (entry.name, *entry.aliases)}
        self.ops: list[Op] = []
        self.signatures = Signatures(annotations, self.groups, rank)
        self.seedless: set[Op] = set()

    # Inputs and outputs

    def add_input(self, draft: InputDraft) -> None:
        written, location = draft.type, draft.origin.place
        if not isinstance(written, TensorDraft) or written.shape is None:
            raise IllFormed(f"input {draft.value!r} must be a tensor with a shape", location, "write its shape")
        try:
            shape = self.sizes.input_shape(draft, written.shape)
            type_ = self.annotations.tensor(written._replace(shape=shape), None)
        except InputError as error:
            raise error.at(location) from None
        dims = tuple(map(self.sizes.text_of, written.shape))
        entry = Input(
            name=draft.name,
            value=self.scope.define(draft.value, type_, location),
            param=draft.param,
            stop_gradient=draft.stop_gradient,
            init=draft.init,
            aliases=draft.aliases,
            dims=dims if any(dims) else (),
            shard=_check_shard(draft.shard, location),
            location=location,
        )
        self.inputs.append((entry, draft.origin))

    def add_module_param(self, draft: InputDraft) -> None:
        """Inputs that share an outside name are tied, which must not happen by accident."""
        origin = self.scope.locate(draft.origin)
        if isinstance(draft.type, TensorDraft) and None in (draft.type.shape or ()):
            raise IllFormed("a module's parameter cannot have a dynamic size", origin.place, "name that size in `dims`")
        names = [self.scope.qualify(name) for name in (draft.name, *draft.aliases)]
        for name in names:
            first = self.outside_names.setdefault(name, origin)
            if first.module != origin.module:
                hint = f"the other is at {first.place}; to share a weight, pass it to the module as an operand"
                raise IllFormed(f"two inputs are named {name!r}", origin.place, hint)
        self.add_input(draft._replace(name=names[0], aliases=tuple(names[1:]), origin=origin))

    def output(self, draft: OutputDraft) -> Output:
        try:
            value = _as_tensor(self.scope.read(draft.value), self.numbers, draft.origin, draft.name)
            found = TensorType(value.shape, value.dtype)
            declared = self.annotations.type(draft.type, found)
            if declared.bare is not found:
                raise IllFormed(f"output {draft.name!r} is a {found}, but is declared as a {declared.bare}")
        except IllFormed as error:
            raise error.at(draft.origin.place) from None
        shard = _check_shard(draft.shard, draft.origin.place)
        return Output(draft.name, value, declared.tensors[0].layout, draft.update, shard, draft.origin.place)

    # Modules

    def add_use(self, use: UseDraft) -> None:
        scope, module = self.scope, self.modules[use.module]
        origin = scope.locate(Origin(use.location))
        if (first := scope.instances.setdefault(use.name, use.location)) is not use.location:
            hint = f"the first is on line {first.line}; give this one another name with `as`"
            raise IllFormed(f"two instances are named {use.name!r}", hint=hint)
        scope.making = use.names
        operands = self.read_operands(use.operands, origin, use.name)
        results = dict(zip(module.yields, map(scope.allocate, use.names)))
        path = scope.qualify(use.name)
        if use.repeat is None:
            values = self.add_instance(module, path, operands, results)
        else:
            values, count = operands[: len(module.yields)], self.sizes.repeats(use)
            for index in range(count):
                with self.sizes.at_index(index):
                    named = results if index == count - 1 else {}
                    values = self.add_instance(module, f"{path}.{index}", (*values, *operands[len(values) :]), named)
        for name, value in zip(use.names, values):
            scope.bind(name, value, origin.place)

    def add_instance(
        self, module: ModuleDraft, path: str, operands: Sequence[Value], results: Mapping[Reference, str]
    ) -> tuple[Value, ...]:
        """`results` has the names that the user gives to what the instance yields. A parameter keeps its own."""
        params = {entry.value for entry in module.params}
        named = {own: name for own, name in results.items() if isinstance(own, str) and own not in params}
        outer, self.scope = self.scope, Scope(self.names, self.sizes.dims, module.ops, path, named)
        for name, value in zip(module.args, operands):
            self.scope.bind(name, value, module.location)
        for entry in module.params:
            self.add_module_param(entry)
        self.add_statements(module.ops)
        yields = self.read_yields(module.yields, module.yielded_at)
        self.scope = outer
        return yields

    # Ops

    def block_ops(self, drafts: Sequence[Statement]) -> tuple[Op, ...]:
        outer, self.ops = self.ops, []
        self.add_statements(drafts)
        ops, self.ops = self.ops, outer
        return tuple(ops)

    def add_statements(self, drafts: Sequence[Statement]) -> None:
        scope = self.scope
        for draft in drafts:
            origin = scope.locate(Origin(draft.location) if isinstance(draft, UseDraft) else draft.origin)
            try:
                if isinstance(draft, UseDraft):
                    self.add_use(draft)
                else:
                    scope.making = draft.names
                    self.add_op(draft, origin, draft.names[0] if draft.names else "")
            except IllFormed as error:
                raise error.at(origin.place) from None

    def read_operands(self, written: Sequence[Reference | OpDraft], origin: Origin, stem: str) -> tuple[Value, ...]:
        """A nested call becomes an op of its own, whose result is named after `stem`, the result of its line."""
        operands = []
        for operand in written:
            if not isinstance(operand, OpDraft):
                operands.append(self.scope.read(operand))
                continue
            results = self.add_op(operand, origin, stem)
            if len(results) != 1:
                message = f"{operand.kind} has {format_count(len(results), 'result')} here, so it cannot be nested"
                raise IllFormed(message, hint="give it a line of its own")
            operands.append(results[0])
        return tuple(operands)

    def read_yields(self, written: Sequence[Reference], location: Location | None) -> tuple[Value, ...]:
        try:
            return tuple(map(self.scope.read, written))
        except IllFormed as error:
            raise error.at(self.scope.locate(Origin(location)).place) from None

    def add_op(self, draft: OpDraft, origin: Origin, stem: str) -> tuple[Value, ...]:
        if self.sizes.resized and (origin.reason or origin.phase != "forward"):
            # Such an op may hold a number that came from a size, such as the count that a mean divides by.
            message = "a pass made this op for the sizes that the file states, so they cannot be changed"
            raise InputError(message, origin.place, "resize the program that the passes started from")
        if draft.kind in self.modules and draft.kind not in REGISTRY:
            raise IllFormed(f"{draft.kind} is a module, and no op", hint=f"write `y = use {draft.kind}(x)`")
        kind, operands = lookup(draft.kind), self.read_operands(draft.operands, origin, stem)
        regions = self.regions(kind, draft, operands) if kind.regions or draft.regions else ()
        if kind is function:
            regions = (self.yield_tensors(regions[0], origin),)
        attrs, types, needs = self.signatures.of(kind, draft, operands, regions)
        if draft.names:
            results = tuple([self.scope.define(name, type_, origin.place) for name, type_ in zip(draft.names, types)])
        else:
            name = self.scope.qualify(".".join(filter(None, (stem, kind.name.strip("_")))))
            results = tuple([Value(self.names.fresh(name), type_) for type_ in types])
        self.ops.append(Op(kind, operands, results, attrs, origin, regions, needs))
        if kind in DROPOUTS and draft.attrs.get("seed") is None:
            self.seedless.add(self.ops[-1])
        if kind is function:
            self.signatures.functions[attrs["name"]] = regions[0]
        return results

    def regions(self, kind: OpDef, draft: OpDraft, operands: Sequence[Value]) -> tuple[Block, ...]:
        """The op's regions, in its own order. One that is not written is empty."""
        blocks = {}
        for region in draft.regions:
            if region.name not in kind.regions:
                raise IllFormed(f"{kind.name} has no region {region.name!r}", hint=suggest(region.name, kind.regions))
            if region.name in blocks:
                raise IllFormed(f"the region {region.name!r} is given twice", hint="keep one")
            blocks[region.name] = self.block(region, types_of(operands), self.scope.locate(draft.origin).place)
        return tuple(blocks.get(name, Block()) for name in kind.regions)

    def block(self, draft: RegionDraft, operands: Sequence[Type], location: Location | None) -> Block:
        """A region's arguments stand for the op's last operands. A function has none, so its types are written."""
        standing: Sequence[Type | None] = operands or [None] * len(draft.args)
        spare = len(standing) - len(draft.args)
        if spare < 0:
            message = f"the region {draft.name!r} has {len(draft.args)} arguments, more than the op has operands"
            raise IllFormed(message, hint="give one argument per carried value")
        with self.scope.region():
            args = tuple(
                self.scope.define(name, self.annotations.type(written, carried), location)
                for (name, written), carried in zip(draft.args, standing[spare:])
            )
            return Block(self.block_ops(draft.ops), self.read_yields(draft.yields, draft.yielded_at), args)

    def yield_tensors(self, body: Block, origin: Origin) -> Block:
        """The results of a call have the types of what its function yields, and a number has none."""
        numbers = Builder(self.names)
        yields = tuple(_as_tensor(value, numbers, origin, "number") for value in body.yields)
        return Block((*body.ops, *numbers.ops), yields, body.args)


def _as_tensor(value: Value, builder: Builder, origin: Origin, stem: str) -> Value:
    if not isinstance(value, Literal):
        return value
    builder.origin, builder.stem = origin, stem
    return builder.call(full, shape=(), value=value.number, dtype=dtypes.concrete(value.dtype)).value


def _check_shard(shard: Shard | None, location: Location | None) -> Shard | None:
    kinds = [term.reduce for term in shard.pending] if shard else []
    for kind in kinds:
        if kind not in REDUCTIONS:
            raise IllFormed(f"unknown reduction {kind!r}", location, suggest(kind, REDUCTIONS))
        if kinds.count(kind) > 1:
            raise IllFormed(f"a shard is a term of two reductions by {kind}", location, "count their terms as one")
    return shard
