"""The lowerings, a module per family of operators."""

from ircli.formats.pytorch.aten.rules import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    convolution,
    creation,
    gathers,
    grids,
    joins,
    losses,
    norms,
    products,
    reductions,
    resampling,
    scatters,
    table,
    views,
)
