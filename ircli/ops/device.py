"""What a captured script does with its device's memory and streams. These ops compute nothing; `report` reads them."""

from __future__ import annotations

from ircli.ir import OpDef
from ircli.ir.attrs import COUNT, DTYPE, SIZES, one_of

allocate = OpDef(
    "allocate",
    "",
    "Marks where a captured script takes memory for the `storage` with this number, and what `role` that has.",
    {
        "storage": COUNT,
        "shape": SIZES,
        "dtype": DTYPE,
        "role": one_of("params", "gradients", "optimizer", "activations"),
    },
    effects=True,
)
free = OpDef(
    "free", "", "Marks where a captured script gives back the memory of `storages`.", {"storages": SIZES}, effects=True
)
on_stream = OpDef(
    "on_stream",
    "",
    "Marks that the next `ops` of a captured script are on a side stream, which has not waited for the last `ahead` "
    "ops before them. Marks are not counted.",
    {"ops": COUNT, "ahead": COUNT},
    effects=True,
)
MARKS = (allocate, free, on_stream)

for _mark in MARKS:
    _mark.types(lambda **attrs: ())
