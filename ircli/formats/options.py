"""What a reader is told beside the file's content."""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from ircli.formats.unsupported import Omissions
from ircli.ir import Program, Shape
from ircli.support.errors import InputError, Location, suggest


class ReadOptions(NamedTuple):
    """`mesh` resizes or supplies mesh axes, `dims` sets named sizes, and `shapes` fixes dynamic inputs.

    `fallback_shapes` are those of the tensors at hand; they serve only for sizes that are still dynamic. `whole` is
    the program that rank programs stand for, where their files do not tell their true shapes. With `omissions`,
    unsupported ops and dynamic sizes are noted there, and are no errors.
    """

    mesh: Mapping[str, int] = MappingProxyType({})
    dims: Mapping[str, int | str] = MappingProxyType({})
    shapes: Mapping[str, Shape] = MappingProxyType({})
    fallback_shapes: Mapping[str, Shape] = MappingProxyType({})
    whole: Program | None = None
    omissions: Omissions | None = None
    dim_locations: Mapping[str, Location | None] = MappingProxyType({})  # of the `dims` that a plan gives

    def refuse_dim(self, name: str, why: str, file: Location | None, hint: str) -> InputError:
        if location := self.dim_locations.get(name):
            return InputError(f"dims.{name}: {why}", location, hint)
        return InputError(f"--dim {name}: {why}", file, hint)

    def check_shape_names(self, inputs: Collection[str], location: Location) -> None:
        for name in self.shapes:
            if name not in inputs:
                raise InputError(f"--shape {name}: the program has no such input", location, suggest(name, inputs))


NO_OPTIONS = ReadOptions()
