"""The ops, a module per family. Importing this package registers them all."""

from ircli.ops import (  # noqa: F401
    attention,
    bitwise,
    collectives,
    contraction,
    control,
    convolution,
    creation,
    elementwise,
    experts,
    indexing,
    manual,
    nn,
    opaque,
    optimizers,
    reduction,
    routing,
    scheduling,
    shape,
    storage,
    structure,
)
