"""The backend that every other falls back to."""

from __future__ import annotations

import numpy as np

from ircli.runtime.arrays import Array, convert_array
from ircli.runtime.backends import Backend


class Numpy(Backend):
    name = "numpy"

    def cast(self, tensor: Array, dtype: str) -> Array:
        return convert_array(np.asarray(tensor), dtype)
