"""The lowerings, a module per family of operators."""

from ircli.formats.pytorch.aten.rules import (  # noqa: F401
    activations,
    arithmetic,
    backward,
    convolution,
    creation,
    data_dependent,
    foreach,
    gathers,
    grids,
    joins,
    losses,
    norms,
    optimizers,
    products,
    reductions,
    resampling,
    scatters,
    table,
    views,
)
