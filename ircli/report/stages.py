"""The stages of a pipeline: where each one lies on the mesh, and which modules it runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ircli.formats.plan.patterns import enclosing_modules
from ircli.ir import Input, Literal, Mesh, Op, Program
from ircli.report.layer_names import Families


class StageSummary(NamedTuple):
    """`modules` are folded over layers, as in `layers.{0-19}`. `first` and `last` are single ones, or "" if none.

    `param_bytes` counts the weights that lie on `mesh` at their global sizes, without the optimizer's state.
    """

    mesh: Mesh
    modules: tuple[str, ...]
    first: str
    last: str
    param_bytes: int

    @property
    def place(self) -> str:
        """`pp=0`, or the name of a mesh that lists its ranks."""
        return ", ".join(filter(None, [self.mesh.name, *(f"{axis}={index}" for axis, index in self.mesh.at)]))


def stages_of(program: Program) -> list[StageSummary]:
    """The stages of a whole program with layouts, in the order of their ranks. Chunks on one mesh are one stage.

    A module is where it computes with its weights, since masks and tables are repeated on every stage. Outside any
    module, the weight's name stands in.
    """
    world = program.count_ranks()
    meshes = dict.fromkeys(op.mesh for op in program.walk() if op.origin.phase == "forward")
    paths: dict[Mesh, dict[str, None]] = {mesh: {} for mesh in meshes if mesh and len(mesh.ranks) < world}
    if len(paths) < 2:
        return []
    held: defaultdict[Mesh, dict[str, int]] = defaultdict(dict)
    for op, weights in _find_weight_uses(program):
        if op.mesh in paths:
            names = [op.origin.module] if op.origin.module else [weight.name for weight in weights]
            paths[op.mesh] |= dict.fromkeys(names)
        for weight in weights:
            if layout := weight.value.layout:
                held[layout.mesh][weight.name] = weight.value.tensor.nbytes
    outermost = _find_outermost(paths)
    families = Families(name for names in outermost.values() for name in names)
    stages = []
    for mesh, names in outermost.items():
        labels = tuple(label for label, _ in families.grouped(names))
        first, last = (names[0], names[-1]) if names else ("", "")
        stages.append(StageSummary(mesh, labels, first, last, sum(held[mesh].values())))
    return sorted(stages, key=lambda stage: min(stage.mesh.ranks))


def _find_weight_uses(program: Program) -> Iterator[tuple[Op, list[Input]]]:
    """The forward ops that combine weights with something else. Without weights, the matrix products."""
    sources = {entry.value: [entry] for entry in program.inputs if entry.is_weight}
    for op in program.walk():
        if op.origin.phase != "forward" or op.regions:
            continue
        operands = [value for value in op.operands if not isinstance(value, Literal)]
        weights = list({weight.name: weight for value in operands for weight in sources.get(value, ())}.values())
        if weights and all(value in sources for value in operands):  # such as a cast, or a gather under ZeRO
            sources.update(dict.fromkeys(op.results, weights))
        elif weights or (not sources and op.kind.flop_rule):
            yield op, weights


def _find_outermost(paths: Mapping[Mesh, Mapping[str, None]]) -> dict[Mesh, list[str]]:
    """For each path, the outermost module around it that no other stage has a part of."""
    homes: defaultdict[str, set[Mesh]] = defaultdict(set)
    for mesh, own in paths.items():
        for path in own:
            for module in enclosing_modules(path):
                homes[module].add(mesh)

    def widen(path: str) -> str:
        return next((module for module in enclosing_modules(path) if len(homes[module]) == 1), path)

    return {mesh: list(dict.fromkeys(map(widen, own))) for mesh, own in paths.items()}
