"""An exported program's signature as a program's inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from ircli.formats.options import ReadOptions
from ircli.formats.pytorch.archive import Archive, Json, Stored
from ircli.formats.pytorch.aten import Tensor
from ircli.formats.pytorch.aten.history import without_known_gradient
from ircli.formats.pytorch.aten.parts import fill_tensor
from ircli.formats.pytorch.attention import simplify_attention
from ircli.formats.pytorch.graph import Missing, Reader
from ircli.formats.pytorch.mixtures import simplify_mixtures
from ircli.formats.pytorch.sharing import merge_tied_inputs
from ircli.formats.pytorch.sizes import Sizes
from ircli.formats.unsupported import Unsupported
from ircli.ir import Input, Origin, Output, Program, Value, dtypes
from ircli.ir.rewriting.rewriter import live_ops
from ircli.ops.lib.merged_dims import unmerge_dims
from ircli.support.errors import InputError, Location

_STATE = ("parameter", "buffer", "tensor_constant")
_WRITTEN = ("parameter_mutation", "buffer_mutation", "user_input_mutation")
_HINT = (
    "write these steps with other ops and with sizes that do not depend on data, try `run_decompositions()` "
    "on the export, or add the ops with --load and `ircli.formats.pytorch.lowering`"
)


class _Port(NamedTuple):
    """A tensor that the graph takes: its outside name, its role, and what the file states of its type."""

    name: str
    role: str
    stated: Json


def convert(archive: Archive, options: ReadOptions) -> Program:
    file = Location(archive.file)
    with archive.reading():
        model = archive.exported_program()
        graph, signature = model["graph_module"]["graph"], model["graph_module"]["signature"]
        ports = [_port(spec, graph, file) for spec in signature["input_specs"]]
        sizes = Sizes({port.name: port.stated["sizes"] for port in ports if port}, options, file)
        sizes.check_assumptions(model["range_constraints"], model.get("guards_code", []))
        interface = _Interface(Reader(archive.file, sizes), archive.tensors(), file)
        try:
            results = interface.reader.run(graph, interface.operands(ports))
        except Unsupported as error:  # where no op is to blame
            raise InputError(f"cannot read this export {error}", file, _HINT) from None
        outputs = tuple(interface.outputs(signature["output_specs"], results))
    unsupported, ops = interface.reader.unsupported, tuple(interface.builder.ops)
    unsupported.report(options.omissions, archive.file, _HINT)
    if not unsupported:  # what leads to a placeholder only seems unread
        ops = live_ops(ops, {output.value for output in outputs})
    name = PurePath(archive.file).name.partition(".")[0]
    program = Program(name if name.isidentifier() else "main", (*interface.inputs.values(),), ops, outputs)
    if not unsupported:
        with archive.reading():
            program = merge_tied_inputs(program, archive, interface.stored)
        program = simplify_attention(unmerge_dims(simplify_mixtures(program)))
    return program.replace(source=archive.file)


def _port(spec: Json, graph: Json, file: Location) -> _Port | None:
    """None for an input that the export has fixed, or that only unsupported ops can read."""
    ((role, content),) = spec.items()
    if role in _STATE:
        return _Port(content[f"{role}_name"], role, graph["tensor_values"][content["arg"]["name"]])
    if role != "user_input" or "as_none" in content["arg"]:
        return None
    if "as_tensor" not in content["arg"]:
        raise InputError("an input of this export is a dynamic number", file, "pass it as a tensor, or make it static")
    name = content["arg"]["as_tensor"]["name"]
    return _Port(name, role, graph["tensor_values"][name])


class _Interface:
    def __init__(self, reader: Reader, stored: Mapping[str, Stored], file: Location) -> None:
        self.reader, self.builder, self.file = reader, reader.translator.builder, file
        self.stored = {name: place for name, place in stored.items() if 0 not in place.shape}
        self.inputs: dict[Tensor, Input] = {}
        self.by_name: dict[str, Tensor] = {}
        self.by_member: dict[str, dict[Stored, Tensor]] = {}
        self.overlaps: dict[Tensor, str] = {}  # each that shares some of its memory, with the name of the other
        self.starts: dict[Tensor, Value] = {}

    def operands(self, ports: Sequence[_Port | None]) -> list[Tensor | Missing | None]:
        """Tensors that overlap are read as two, which holds only while neither changes."""
        operands = [port and self.take(port) for port in ports]
        self.builder.origin = Origin(self.file)
        for tensor, other in self.overlaps.items():
            name = self.builder.stem = self.inputs[tensor].name
            cause = f"{name} overlaps {other} in memory; give it a copy of its own with `clone()`"
            tensor.write(without_known_gradient(tensor.read(), cause))
        self.starts = {tensor: tensor.read().value for tensor in self.inputs}
        return operands

    def take(self, port: _Port) -> Tensor | Missing:
        """Names for one and the same stored tensor are tied: they are one input."""
        if not isinstance(port.name, str):
            raise TypeError(f"{port.name!r} is no name")
        if port.name in self.by_name:
            message = f"both an input and a tensor of the model are called {port.name!r}"
            raise InputError(message, self.file, "rename the argument of `forward`")
        place = self.stored.get(port.name) if port.role in _STATE else None
        neighbours = self.by_member.setdefault(place.member, {}) if place else {}
        if place in neighbours:
            tensor = self.by_name[port.name] = neighbours[place]
            entry = self.inputs[tensor]
            if entry.stop_gradient == self.is_trained(port):
                message = f"{entry.name} and {port.name} share their memory, but only one of them is trained"
                raise InputError(message, self.file, "give one of them a copy of its own with `clone()`")
            self.inputs[tensor] = entry._replace(aliases=(*entry.aliases, port.name))
            return tensor
        try:
            meta = self.reader.meta(port.stated)
        except Unsupported as error:
            return Missing(f"the input {port.name}", str(error), Origin(self.file))
        value, is_state, trained = self.builder.value(meta.type, port.name), port.role in _STATE, self.is_trained(port)
        tensor = self.by_name[port.name] = self.reader.translator.tensor(value, meta, trained)
        # A `detach` of what has no gradient leaves no op, so a plan must not train such an input.
        frozen = not trained and (is_state or dtypes.is_float(value.dtype))
        self.inputs[tensor] = Input(port.name, value, is_state, frozen, location=self.file)
        if place:
            for other in (held for there, held in neighbours.items() if _overlap(place, there)):
                self.overlaps |= {tensor: self.inputs[other].name, other: port.name}
            neighbours[place] = tensor
        return tensor

    @staticmethod
    def is_trained(port: _Port) -> bool:
        return port.role == "parameter" and bool(port.stated["requires_grad"])

    def outputs(self, specs: list[Json], results: list[Any]) -> Iterator[Output]:
        """`out0`, `out1`, ... count what the model returns, None included. Written inputs follow as updates."""
        returned = []
        self.builder.origin, self.builder.stem = Origin(self.file), "result"
        for spec, result in zip(specs, results, strict=True):
            ((role, content),) = spec.items()
            if role in _WRITTEN and isinstance(result, Tensor):
                returned.append((self.by_name[content[role.replace("mutation", "name")]], result.read()))
            elif role not in (*_WRITTEN, "token", "user_output", "loss_output"):
                hint = "export the forward pass alone; a plan's `train` adds the rest"
                raise InputError(f"this export has an output of the kind {role}", self.file, hint)
        mine = [result for spec, result in zip(specs, results) if spec.keys() & {"user_output", "loss_output"}]
        for index, result in enumerate(mine):
            if (value := self.value_of(result)) is not None:
                yield Output(f"out{index}", value, location=self.file)
        for tensor, new in returned:
            tensor.write(new)
        for tensor, entry in self.inputs.items():
            if tensor.read().value is not self.starts[tensor]:
                if other := self.overlaps.get(tensor):
                    message = f"the model writes to {entry.name}, which overlaps {other} in memory"
                    raise InputError(message, self.file, "keep one tensor, and take the view of it inside `forward`")
                yield Output(entry.name, tensor.read().value, update=True, location=self.file)

    def value_of(self, result: Any) -> Value | None:
        if isinstance(result, Tensor):
            return result.read().value
        dtype = {bool: "bool", int: "i64", float: "f64"}.get(type(result))
        return fill_tensor(self.builder, (), result, dtype).value if dtype else None


def _overlap(a: Stored, b: Stored) -> bool:
    starts, stops = zip(*map(_span, (a, b)))
    if max(starts) >= min(stops):
        return False
    from ircli.formats.pytorch.weights import overlap

    return overlap(a, b)


def _span(place: Stored) -> tuple[int, int]:
    """In bytes."""
    last = place.offset + sum((n - 1) * step for n, step in zip(place.shape, place.strides))
    return place.offset * dtypes.WIDTH[place.dtype], (last + 1) * dtypes.WIDTH[place.dtype]
