"""NumPy's dtype for each of the IR's. Importing this module imports numpy."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from ircli.ir import dtypes


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype for a short name. ml_dtypes is slow to import, so only bf16 pays for it."""
    if name == "bf16":
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype(dtypes.LONG_NAMES[dtypes.concrete(name)])
