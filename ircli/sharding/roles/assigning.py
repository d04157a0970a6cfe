"""Writes the layouts that the roles ask for into a forward program. A layout that the program has already stays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import gcd
from typing import NamedTuple, NoReturn

from ircli.ir import Axis, Input, Layout, Op, Program, Rewriter, Value
from ircli.ir.layout import Axes
from ircli.ir.mesh import count_shards
from ircli.sharding.axes import is_free
from ircli.sharding.roles.block_inputs import separate_block_inputs
from ircli.sharding.roles.context import lay_out_attention
from ircli.sharding.roles.experts import find_experts, list_copies, mark_experts
from ircli.sharding.roles.fused import split_fused_weights
from ircli.sharding.roles.model import Model
from ircli.sharding.roles.tensor import Width, choose_widths, count_units
from ircli.support.errors import InputError, Location


class Derived(NamedTuple):
    """The layout that some `roles` give an input. It does not apply if the input is `overridden`."""

    entry: Input
    layout: Layout
    roles: tuple[str, ...]
    overridden: bool


def assign_roles(program: Program) -> tuple[Program, list[Derived]]:
    """The program without `parallel`, and what was derived for its inputs. It has no vectors, calls or writes."""
    assigner = _Assigner(program)
    return assigner.run(), assigner.derived()


class _Assigner:
    def __init__(self, program: Program) -> None:
        self.plan, self.mesh, parallel = program.plan, program.mesh, program.plan.parallel
        self.data, self.context = self.axes(parallel.data), self.axes([parallel.context])
        self.tensor, self.expert = self.axes([parallel.tensor]), self.axes([parallel.expert])
        self.sequence = self.tensor if parallel.sequence else ()
        self.model = separate_block_inputs(split_fused_weights(Model(program))) if self.tensor else Model(program)
        self.wanted: defaultdict[Value, dict[int, Axes]] = defaultdict(dict)
        self.roles: defaultdict[Value, dict[str, None]] = defaultdict(dict)
        self.routed: dict[Op, list[Axes]] = {}

    def axes(self, names: Sequence[str | None]) -> Axes:
        return tuple(axis for name in names if name and (axis := self.mesh.axis(name)).size > 1)

    def run(self) -> Program:
        if self.data:
            self.shard_batch()
        if self.context:
            self.shard_tokens()
        if self.expert:
            self.shard_experts()
        widths = self.shard_widths() if self.tensor else []
        if (self.tensor or self.context) and not self.plan.activations:
            self.shard_stream(widths)
        layouts = {value: self.layout(value) for value in self.wanted if not _is_laid_out(value)}
        for op in (op for width in widths for op in width.rows if op.kind.looks_up):
            (y,), table = op.results, self.model.activations.weights[op.operands[0]]
            is_sharded = table in layouts or _axes_of(table, 0) == self.tensor
            if is_sharded and not _is_laid_out(y):  # or else a table may be gathered, where that is cheaper
                mesh = y.layout.mesh if y.layout else self.mesh
                layouts[y] = Layout(mesh, None, tuple((axis, "sum") for axis in self.tensor))
        plan = self.plan.without("parallel")
        if (regathered := self.sequence + self.context) and plan.train.loss and "regather" not in plan.train.given:
            plan = plan.replace(train=plan.train.replace(regather=[axis.name for axis in regathered]))
        program = mark_experts(self.model.program, self.routed, *self.expert) if self.routed else self.model.program
        program = _Annotator(program, layouts).run().replace(plan=plan)
        return lay_out_attention(program, *self.context) if self.context and not plan.activations else program

    def derived(self) -> list[Derived]:
        return [
            Derived(entry, self.layout(entry.value), tuple(self.roles[entry.value]), _is_laid_out(entry.value))
            for entry in self.model.program.inputs
            if entry.value in self.wanted
        ]

    def want(self, role: str, value: Value, dim: int, axes: Axes) -> None:
        dims = self.wanted[value]
        taken = [axis for each in dims.values() for axis in each]
        dims[dim] = dims.get(dim, ()) + tuple(axis for axis in axes if is_free(axis, taken))
        self.roles[value][role] = None

    def layout(self, value: Value) -> Layout:
        """Of data, the dimensions that no role names stay open, for the passes to choose."""
        rest = None if value in self.model.activations.data else ()
        mesh = value.layout.mesh if value.layout else self.mesh
        return Layout(mesh, tuple(self.wanted[value].get(dim, rest) for dim in range(len(value.shape))))

    def refuse(self, role: str, why: str, hint: str) -> NoReturn:
        where = self.plan.where("parallel", role) or Location(self.model.program.source)
        raise InputError(f"`parallel.{role}` finds nothing to shard: {why}", where, hint)

    def data_with(self, dims: dict[Value, int]) -> list[tuple[Value, int]]:
        """Labels and masks stay open, and follow from how they are used."""
        return [(value, dims[value]) for value in self.model.entries if value in dims]

    def shard_batch(self) -> None:
        found = self.data_with(self.model.batch)
        if not found:
            self.refuse("data", "the program has no input with a batch", "the batch is in `inputs`, not `params`")
        if (rows := found[0][0].shape[found[0][1]]) == 1:
            name = self.model.inputs[found[0][0]].name
            self.refuse("data", f"{name} has {rows} row", f"give it a batch of {count_shards(self.data)} or more")
        for value, dim in found:
            self.want("data", value, dim, self.data)

    def shard_tokens(self) -> None:
        tokens, batch = self.model.tokens, self.model.batch
        found = [(x, dim) for x, dim in tokens.items() if x.shape[dim] > 1 and (dim != batch.get(x) or not self.data)]
        if not found:
            self.refuse("context", "the products with weights have no rows but the batch", "name the axis under `data`")
        for value, dim in self.data_with(dict(found)):
            self.want("context", value, dim, self.context)

    def shard_experts(self) -> None:
        found = find_experts(self.model)
        if not found:
            why = "no product chooses a matrix for each row, as a mixture of experts does"
            self.refuse("expert", why, "name the axis under `data` alone")
        (axis,) = self.expert
        for experts in found:
            if experts.size % axis.size:
                message = f"{experts.size} experts do not divide evenly over {axis.name}={axis.size}"
                raise InputError(
                    message, self.plan.where("parallel", "expert") or experts.op.location, "resize the axis"
                )
            for weight, dim in experts.reads.items():
                self.want("expert", weight, dim, self.expert)
            if not any(_is_laid_out(x) and axis not in _axes_of(x, dim) for x, dim in experts.reads.items()):
                self.route_rows(experts.op, axis)

    def route_rows(self, op: Op, axis: Axis) -> None:
        """Rows are sharded as the data is. If that is replicated over the axis, its ranks share out the tokens."""
        model, ids = self.model, op.operands[-1]
        batch, tokens = (
            next((self.given_axes(x, dim) for x, dim in self.data_with(dims)), ())
            for dims in (model.batch, model.tokens)
        )
        rows: list[Axes] = [batch, *[()] * (len(ids.shape) - 1)]
        for each in (*tokens, axis) if len(rows) > 1 else (axis,):
            rows[-1] += (each,) if is_free(each, [taken for axes in rows for taken in axes]) else ()
        self.routed[op] = rows
        for value in list_copies(model, op.operands[0]) if len(rows) == 2 and op.kind.flop_rule else ():
            for dim, axes in enumerate(rows):  # so a token is gathered before it is copied
                self.want("expert", value, dim, axes)

    def given_axes(self, value: Value, dim: int) -> Axes:
        return _axes_of(value, dim) if _is_laid_out(value) else self.wanted.get(value, {}).get(dim, ())

    def shard_widths(self) -> list[Width]:
        (axis,), model = self.tensor, self.model
        widths = choose_widths(model, trains=self.plan.train.loss is not None)
        sharded = [width for width in widths if self.shard_width(width, axis)]
        if not model.products:
            self.refuse("tensor", "no product has a weight", "declare the weights as `params`, or in train.params")
        if not widths:
            why = "no product's outputs reach another product, as in an MLP, without being mixed on the way"
            self.refuse("tensor", why, "write the layouts under `shard`")
        if not sharded:
            self.refuse("tensor", f"no number of heads has a factor in common with {axis.size}", "resize the axis")
        return sharded

    def shard_width(self, width: Width, axis: Axis) -> bool:
        """With fewer heads than ranks, a major part of the axis shards them, and the rest holds replicas."""
        counts = {}
        for product in (op for op in width.columns + width.rows if op in self.model.products):
            units = count_units(self.model, width, product)
            for operand in filter(self.model.activations.weights.__contains__, product.operands):
                counts[self.model.activations.weights[operand]] = gcd(units or axis.size, axis.size)
        if set(counts.values()) == {1}:
            return False
        cache = {x: dim for x, dim in width.reach.dims.items() if x in self.model.activations.kv_cache.inputs}
        for weight, dim in (width.weights | cache).items():
            count = counts.get(weight, min(counts.values(), default=axis.size))
            if len(weight.shape) > 1 or weight in counts or self.plan.train.zero.stage:  # which would close it
                self.want("tensor", weight, dim, (axis.split(count)[0],) if count > 1 else ())
        return True

    def shard_stream(self, widths: Iterable[Width]) -> None:
        """What passes between the blocks: the results of row-parallel products, and what is added to them."""
        model = self.model
        starts = [op.results[0] for width in widths for op in width.rows if op not in self.routed] or [
            op.results[0] for op in model.products
        ]
        inner = {value for width in widths for value in width.reach.dims}
        stream = [x for x in self.downstream(starts) if x not in inner and x in model.tokens]
        if self.sequence and not any(x.shape[model.tokens[x]] > 1 for x in stream):
            self.refuse("sequence", "nothing that passes between the blocks has tokens", "set it to false")
        for value in stream:
            if value in model.batch:
                self.want("data", value, model.batch[value], self.data)
            self.want("sequence", value, model.tokens[value], self.context + self.sequence)

    def downstream(self, starts: Sequence[Value]) -> list[Value]:
        """The values of their shape that follow from `starts` without a product."""
        found, left = dict.fromkeys(starts), list(starts)
        while left:
            value = left.pop()
            for op in self.model.flow.users[value]:
                if not op.kind.flop_rule and not op.regions and len(op.results) == 1:
                    (result,) = op.results
                    if result not in found and result.type.tensors[0].size == value.tensor.size:
                        found[result] = None
                        left.append(result)
        return list(found)


def _is_laid_out(value: Value) -> bool:
    return value.layout is not None and (value.layout.dims is not None or bool(value.layout.partial))


def _axes_of(value: Value, dim: int) -> Axes:
    return value.layout.dim_axes[dim] if value.layout and value.layout.dims else ()


class _Annotator(Rewriter):
    def __init__(self, program: Program, layouts: dict[Value, Layout]) -> None:
        super().__init__(program)
        self.layouts = layouts

    def run(self) -> Program:
        inputs = tuple(entry.with_value(self.annotate(entry.value)) for entry in self.program.inputs)
        return super().run().replace(inputs=inputs)

    def annotate(self, value: Value) -> Value:
        return self.retype(value, value.tensor.laid_out(self.layouts[value])) if value in self.layouts else value

    def visit(self, op: Op) -> None:
        self.keep(op.replace(results=tuple(map(self.annotate, op.results))))
