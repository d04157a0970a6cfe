"""Costs that are probably mistakes in a plan. None of them changes a result."""

import re
from collections.abc import Container, Hashable, Iterator
from math import prod
from typing import NamedTuple

from ircli.analysis.varying import Varying
from ircli.cost.flops import flops_of
from ircli.cost.traffic import Traffic
from ircli.ir import Input, Op, Program, Value
from ircli.ops import collectives
from ircli.ops.nn import cross_entropy
from ircli.report.collective_table import without_names
from ircli.report.layer_names import group_label
from ircli.sharding.reshard.explain import is_fallback
from ircli.support.errors import Location
from ircli.support.units import format_bytes

_REARRANGES = {"identity", "stop_gradient", "cast", "reshape", "transpose", "all_gather", "all_to_all", "exchange"}


class Lint(NamedTuple):
    code: str
    message: str
    module: str
    location: Location | None

    @property
    def key(self) -> Hashable:
        """Equal for the same mistake in another layer or on another rank."""
        names = re.findall(r"`([^`]*)`", self.message) if self.code == "parameter-gathered" else ()
        return self.code, self.module or self.location, without_names(self.message), *map(group_label, names)


def _lint_at(code: str, message: str, op: Op) -> Lint:
    return Lint(code, message, group_label(op.origin.module), op.origin.location or op.location)


def lint_gathers(program: Program, traffic: Traffic, whole: Program) -> Iterator[Lint]:
    """Of one rank's program. `whole` has the plan, which may ask for parameters to be gathered."""
    moving = [entry for entry in traffic.collectives if entry.received]
    if not moving:
        return
    sources = _sources(program)
    logits = {sources.get(value, value) for value in _logits(program)}
    params = {entry.value: entry for entry in program.inputs if entry.param and not whole.plan.train.zero.stage}
    for entry in moving:
        op, over = entry.op, f" over {'*'.join(entry.axes)}" if entry.axes else ""
        if is_fallback(op.origin.reason):
            advice = "keep that dimension replicated, or shard another"
            message = f"{op.origin.reason}, so it falls back to {op.kind.name}; {advice}"
            yield _lint_at("fallback", message, op)
        for value in _gathered(op):
            result, source = value.tensor, sources[value]
            if source in params and result.size == _global_size(params[source]) > source.tensor.size:
                what = f"the full parameter `{params[source].name}` ({format_bytes(result.nbytes)}) is gathered{over}"
                yield _lint_at("parameter-gathered", f"{what}; unless that is meant (FSDP), shard it as it is read", op)
            elif source in logits:
                what = f"the logits `{source.name}` are gathered{over} ({format_bytes(result.nbytes)})"
                yield _lint_at("logits-gathered", f"{what}; cross_entropy can work on their shards", op)


def _gathered(op: Op) -> list[Value]:
    if op.kind not in (collectives.all_gather, collectives.exchange):
        return []
    return [result for shard, result in zip(op.operands, op.results) if result.tensor.size > shard.tensor.size]


def _global_size(param: Input) -> int:
    return prod(param.shard.shape) if param.shard else param.value.tensor.size


def _sources(program: Program) -> dict[Value, Value]:
    """For each value that only rearranges another, the first of that chain."""
    sources: dict[Value, Value] = {}
    for op in program.walk():
        if op.kind.name in _REARRANGES:
            for value, result in zip(op.operands, op.results):
                sources[result] = sources.get(value, value)
    return sources


def _logits(program: Program) -> Iterator[Value]:
    """Told by their use, by their name, or by the module that makes them."""
    for op in program.walk():
        if op.kind is cross_entropy:
            yield op.operands[0]
        elif op.origin.phase == "forward":
            in_head = op.kind.flop_rule and op.origin.module.endswith("lm_head")
            yield from [value for value in op.results if in_head or value.name == "logits"]
    yield from (output.value for output in program.outputs if output.name == "logits")


def lint_repeated_products(laid_out: Program, running: Container[str]) -> Iterator[Lint]:
    """Of a program with layouts. `running` names the results of the products that some rank computes."""
    varying = Varying(laid_out)
    for op in laid_out.walk():
        if flops_of(op) and op.mesh and op.results[0].name in running and not op.regions:
            layouts = [value.layout for value in op.operands + op.results if value.layout]
            used = {axis.name for layout in layouts for axis in layout.axes} | varying.of(op.results)
            if idle := [axis for axis in op.mesh.axes if axis.size > 1 and axis.name not in used]:
                ranks, over = prod(axis.size for axis in idle), "*".join(axis.name for axis in idle)
                what = f"the same {op.kind.name} `{op.results[0].name}` is computed by all {ranks} ranks of {over}"
                yield _lint_at("repeated-work", f"{what}; shard one of its operands over {over}", op)
