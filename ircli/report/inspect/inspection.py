"""What a plan's author needs to know of a program: its names, its sizes, and what the plan's patterns match."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ircli.formats.lenient import LenientRead
from ircli.formats.plan.patterns import enclosing_modules, module_paths
from ircli.formats.unsupported import UnsupportedOp
from ircli.ir import Input, Output, Shard, TensorType, dtypes
from ircli.ir.layout import OPEN
from ircli.report.inspect.matches import match_patterns
from ircli.sharding.roles import Derived


class Port(NamedTuple):
    """An input or an output. `dynamic` lists the dimensions whose sizes are only examples.

    `pattern` is the one in the plan's `shard` that gave it its layout.
    """

    name: str
    type: TensorType
    shard: Shard | None
    aliases: tuple[str, ...] = ()
    trained: bool = False
    dynamic: tuple[int, ...] = ()
    pattern: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "aliases": list(self.aliases),
            "type": str(self.type),
            "shape": list(self.type.shape),
            "dtype": self.type.dtype,
            "dynamic": list(self.dynamic),
            "bytes": self.type.nbytes,
            "trained": self.trained,
            "pattern": self.pattern,
            "piece": self.shard and {"shape": list(self.shard.shape), "box": list(map(list, self.shard.box))},
        }


class Inspection:
    """`modules` maps each module's path to the number of parameter elements whose names lie under it.

    `error` says why the plan does not fit the program. The ports are then as they are without the plan.
    `derived` has the layouts that the plan's `parallel` gives the inputs.
    """

    def __init__(self, read: LenientRead, derived: Sequence[Derived] = ()) -> None:
        self.program, self.ranks, self.error = read.program, read.ranks, read.error
        self.unsupported = read.omissions.unsupported
        self.patterns = match_patterns(self.program, read.plan)
        self.derived = derived
        self._dynamic = read.omissions.dynamic
        self._sharded_by = {name: m.pattern for m in self.patterns if m.key == "shard" for name in m.matched}
        self.inputs = self._ports(entry for entry in self.program.inputs if not entry.param)
        self.params = self._ports(entry for entry in self.program.inputs if entry.param)
        self.outputs = [_output(output) for output in self.program.outputs if not output.update]
        self.updates = [_output(output) for output in self.program.outputs if output.update]
        held: Counter[str] = Counter()
        for port in self.params:
            owners = {module for name in (port.name, *port.aliases) for module in enclosing_modules(name)}
            held.update(dict.fromkeys(owners, port.type.size))
        self.modules = {path: held[path] for path in module_paths(self.program)}

    def _ports(self, entries: Iterable[Input]) -> list[Port]:
        """Inputs that are fed the same tensor count once."""
        ports: dict[tuple[str, Shard | None], Port] = {}
        for entry in entries:
            name = entry.name
            dynamic = tuple(dim for dim, size in enumerate(self._dynamic.get(name, ())) if size is None)
            port = Port(name, entry.value.tensor, entry.shard, entry.aliases, entry.is_trained, dynamic)
            ports.setdefault((name, entry.shard), port._replace(pattern=self._sharded_by.get(name)))
        return list(ports.values())

    @property
    def totals(self) -> dict[str, int]:
        return {
            "ops": sum(1 for _ in self.program.walk()),
            "param_elements": sum(port.type.size for port in self.params),
            "param_bytes": sum(port.type.nbytes for port in self.params),
            "trained_elements": sum(port.type.size for port in self.params if port.trained),
        }

    @property
    def unmatched_params(self) -> list[Port]:
        """Those that no `shard` pattern matches, if there are such patterns and no roles."""
        has_patterns = any(match.key == "shard" for match in self.patterns) and not self.derived
        return [port for port in self.params if has_patterns and port.pattern is None]

    def to_json(self) -> dict[str, Any]:
        program = self.program
        ports = {"inputs": self.inputs, "params": self.params, "outputs": self.outputs, "updates": self.updates}
        return {
            "name": program.name,
            "rank": program.rank,
            "ranks": self.ranks,
            "world": program.count_ranks(),
            "mesh": dict(program.mesh.sizes),
            "dims": dict(program.dims),
            "totals": self.totals,
            **{key: [port.to_json() for port in listed] for key, listed in ports.items()},
            "modules": [{"path": path, "param_elements": count} for path, count in self.modules.items()],
            "unsupported": list(map(_describe_unsupported, self.unsupported)),
            "patterns": [match.to_json() for match in self.patterns],
            "derived": list(map(_describe_derived, self.derived)),
            "unmatched_params": [port.name for port in self.unmatched_params],
            "error": self.error and str(self.error),
        }


def _output(output: Output) -> Port:
    type_ = TensorType(output.value.shape, dtypes.concrete(output.value.dtype), output.layout)
    return Port(output.name, type_, output.shard)


def _describe_derived(derived: Derived) -> dict[str, Any]:
    entry, layout, roles, overridden = derived
    shard = [OPEN if axes is None else list(map(str, axes)) for axes in layout.dims or ()]
    box = entry.shard and list(map(list, entry.shard.box))
    return {"name": entry.name, "box": box, "roles": list(roles), "shard": shard, "overridden": overridden}


def _describe_unsupported(op: UnsupportedOp) -> dict[str, Any]:
    first = {"location": op.first.location and str(op.first.location), "module": op.first.module}
    return {"name": op.name, "reason": op.reason, "count": op.uses, **first}
