"""What branches and loops ask of layouts."""

from __future__ import annotations

from ircli.ir import Layout, Mesh, Op, Value, walk
from ircli.sharding.axes import covering


def condition_layout(op: Op, condition: Value, default: Mesh) -> Layout:
    """Every rank that takes any part in the regions of `op` needs the whole condition."""
    meshes = [
        layout.mesh
        for inner in walk([op])
        for value in (*inner.results, *(arg for region in inner.regions for arg in region.args))
        if (layout := value.layout)
    ]
    return Layout.replicated(covering(meshes or [default]), len(condition.shape))
