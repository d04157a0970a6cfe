"""Meshes and shards as people read them."""

from __future__ import annotations

from ircli.ir import Mesh, Shard


def describe_mesh(mesh: Mesh, rank: int | None = None) -> str:
    """`, at dp=0, tp=1 of the mesh dp=2, tp=2`, to follow the name of a rank; nothing if there are no axes."""
    if not mesh.axes:
        return ""
    sizes = ", ".join(f"{axis.name}={axis.size}" for axis in mesh.axes)
    if rank is None or rank not in mesh:
        return f" on the mesh {sizes}"
    place = ", ".join(f"{axis.name}={mesh.index([axis], rank)}" for axis in mesh.axes)
    return f", at {place} of the mesh {sizes}"


def describe_shard(shard: Shard | None) -> str:
    """`[0:4, :]`, `all`, or `all, one of 2 terms of a partial sum`."""
    if shard is None:
        return ""
    spans = [":" if span == (0, length) else f"{span[0]}:{span[1]}" for span, length in zip(shard.box, shard.shape)]
    box = f"[{', '.join(spans)}]" if set(spans) - {":"} else "all"
    box = box if shard.elements is None else shard.place
    return box + "".join(f", one of {term.of} terms of a partial {term.reduce}" for term in shard.pending)
