"""Paddle's ops in terms of ircli's, a module per family. Importing this package declares them all."""

from ircli.formats.paddle.rules import (  # noqa: F401
    activations,
    communication,
    contraction,
    convolution,
    creation,
    elementwise,
    indexing,
    loss_scaling,
    losses,
    norms,
    optimizers,
    pooling,
    recurrent,
    reduction,
    resampling,
    shape,
    slicing,
    vocabulary,
)
