"""The built-in lowerings, a module per family. Importing this package registers them all."""

from ircli.formats.stablehlo.rules import (  # noqa: F401
    arithmetic,
    batch_norm,
    bits,
    contraction,
    control,
    dynamic,
    functions,
    indexing,
    manual,
    reduction,
    shape,
    sorting,
    windows,
)
