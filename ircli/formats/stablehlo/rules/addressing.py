"""Where the windows of a gather or a scatter lie, in terms of ircli's look-ups.

The operand's dimensions are of three kinds. Batching dimensions run along with one of the indices. Indexed ones are
merged into one dimension of rows. The others pass through. Only the indexed ones are ever merged, so the rest keep
their layouts. A dimension is labelled with its number in the operand, or with ("index", its number in the indices).
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod

from ircli.formats.stablehlo.registry import Use
from ircli.formats.stablehlo.rules.arranging import arrange_dims, pad_edges, slice_checked
from ircli.formats.stablehlo.rules.shape import as_index
from ircli.ir import IllFormed, Number, Shape, Sym, lookup
from ircli.ops.elementwise import clip, equal, logical_and, where
from ircli.ops.indexing import embedding, reduce_along_axis, segment_sum, sum_along_axis, take_along_axis


class Addressing:
    """`op` has the dimension numbers under gather's names, and `sizes` is the window's in each operand dimension."""

    def __init__(self, op: Use, shape: Shape, indices: Sym, sizes: Shape) -> None:
        if any(not 0 <= size <= length for size, length in zip(sizes, shape, strict=True)):
            raise IllFormed(f"a window of {list(sizes)} does not fit into {list(shape)}")
        self.builder, self.shape, self.sizes = op.builder, shape, sizes
        vector = op.attrs.get("index_vector_dim", 0)
        if not 0 <= vector <= indices.ndim:
            raise IllFormed(f"index_vector_dim = {vector} is outside indices of {indices.ndim} dimensions")
        self.batching = op.dims("operand_batching_dims", len(shape))
        paired = dict(zip(op.dims("start_indices_batching_dims", indices.ndim), self.batching, strict=True))
        points: list[Hashable] = [paired.get(dim, ("index", dim)) for dim in range(indices.ndim) if dim != vector]
        started = op.dims("start_index_map", len(shape))
        # A window that spans a dimension can only start at 0. Its other starts are clamped, or skipped.
        self.indexed = sorted(dim for dim in started if sizes[dim] < shape[dim])
        self.passing = [dim for dim in range(len(shape)) if dim not in (*self.batching, *self.indexed)]
        self.points = [*points, *(dim for dim in self.indexed if sizes[dim] > 1)]  # the dimensions of the row numbers
        self.row_count = prod(shape[dim] for dim in self.indexed)

        self._split_starts(indices, vector, points, started)
        self._label_dims(op, points)

    def _split_starts(self, indices: Sym, vector: int, points: list[Hashable], started: Shape) -> None:
        indices = arrange_dims(as_index(indices), range(indices.ndim), range(max(indices.ndim, vector + 1)))
        if indices.shape[vector] != len(started):
            raise IllFormed(f"an index has {indices.shape[vector]} entries, but addresses {len(started)} dimensions")
        labels = [*points[:vector], "entry", *points[vector:]]
        self.starts = {
            dim: arrange_dims(slice_checked(indices, vector, entry, entry + 1), labels, self.points)
            for entry, dim in enumerate(started)
        }
        counts: dict[Hashable, int] = dict([*enumerate(self.sizes), *zip(labels, indices.shape)])
        self.counts = tuple(counts[label] for label in self.points)

    def _label_dims(self, op: Use, points: list[Hashable]) -> None:
        shape, counts = self.shape, dict(zip(self.points, self.counts))
        dropped = (*op.dims("collapsed_slice_dims", len(shape)), *self.batching)
        window, rest = [dim for dim in range(len(shape)) if dim not in dropped], iter(points)
        placed = dict(zip(op.dims("offset_dims", len(points) + len(window)), window, strict=True))
        self.window_labels = [placed[dim] if dim in placed else next(rest) for dim in range(len(points) + len(window))]

        # With batching dimensions, the rows stand in for the longest of the others, and x broadcasts along the rest.
        free = [label for label in self.points if label not in self.batching]
        self.axis_label = max(free, key=lambda label: counts[label], default="none")
        self.labels = [*self.points, *([] if free else ["none"]), *self.passing]
        self.axis = self.labels.index(self.axis_label)

    def fixed_corner(self, indices: Sequence[Number] | None) -> Shape | None:
        """Where the window begins, if there is just one, its `indices` are known, and it lies inside the operand."""
        if not indices or len(indices) != len(self.starts) or self.batching:
            return None
        starts = dict(zip(self.starts, map(int, indices)))
        corner = tuple(starts.get(dim, 0) for dim in range(len(self.shape)))
        return corner if all(0 <= at <= n - size for at, n, size in zip(corner, self.shape, self.sizes)) else None

    def rows(self, clamp: bool) -> Sym:
        """The row of each point. Without `clamp`, a window that reaches outside gets rows that do not exist."""
        dtype = "i64" if self.row_count >= 2**31 or any(x.dtype == "i64" for x in self.starts.values()) else "i32"
        rows, inside = self.builder.fill(0, self.counts, dtype), self.builder.fill(True, (), "bool")
        for dim in sorted(self.starts):
            start, size = self.starts[dim].astype(dtype), self.sizes[dim]
            if clamp or len(self.starts) > 1 or size > 1 or dim not in self.indexed:
                start = clip(start, 0, self.shape[dim] - size)
                inside = logical_and(inside, equal(start, self.starts[dim]))
            if dim in self.indexed:
                rows = rows * self.shape[dim] + start
                rows = rows + self.builder.iota(self.counts, self.points.index(dim), dtype) if size > 1 else rows
        return rows if clamp else where(inside, rows, -1)

    def to_table(self, x: Sym) -> Sym:
        """An operand as [*batching, rows, *passing]."""
        for dim in self.passing:
            x = slice_checked(x, dim, 0, self.sizes[dim])
        x = x.transpose((*self.batching, *self.indexed, *self.passing))
        return x.reshape((*x.shape[: len(self.batching)], self.row_count, *(self.sizes[dim] for dim in self.passing)))

    def from_table(self, table: Sym, filler: Sym | float) -> Sym:
        """The inverse of `to_table`. What that leaves out is filled. Passing dimensions may have size 1 throughout."""
        count, order = len(self.batching), (*self.batching, *self.indexed, *self.passing)
        x = table.reshape((*table.shape[:count], *(self.shape[dim] for dim in self.indexed), *table.shape[count + 1 :]))
        x = arrange_dims(x, order, range(len(order)))
        missing = tuple(length - self.sizes[dim] if dim in self.passing else 0 for dim, length in enumerate(self.shape))
        x = x.broadcast_to(length - more if more else size for size, length, more in zip(x.shape, self.shape, missing))
        return pad_edges(x, filler, (0,) * x.ndim, missing)

    def take_rows(self, table: Sym, rows: Sym, offset: int | None = None) -> Sym:
        """The rows of a table, as [*points, *passing]."""
        if not self.batching:
            return embedding(table, rows, offset=offset)
        table = arrange_dims(table, [*self.batching, self.axis_label, *self.passing], self.labels)
        found = take_along_axis(table, arrange_dims(rows, self.points, self.labels), axis=self.axis, offset=offset)
        return arrange_dims(found, self.labels, [*self.points, *self.passing])

    def combine_rows(self, x: Sym, rows: Sym, reduce: str) -> Sym:
        """A table whose rows each combine those of x, which is [*points, *passing], that `rows` sends there."""
        if reduce == "sum" and not self.batching:
            return segment_sum(x, rows, size=self.row_count, offset=0)
        x, rows = (
            arrange_dims(x, [*self.points, *self.passing], self.labels),
            arrange_dims(rows, self.points, self.labels),
        )
        kind, attrs = (sum_along_axis, {}) if reduce == "sum" else (reduce_along_axis, {"reduce": reduce})
        x = kind(x, rows, axis=self.axis, size=self.row_count, offset=0, **attrs)
        kept = [*self.batching, self.axis_label, *self.passing]
        others = [dim for dim, label in enumerate(self.labels) if label not in kept and x.shape[dim] != 1]
        return arrange_dims(lookup(reduce)(x, axis=others, keepdims=True) if others else x, self.labels, kept)
