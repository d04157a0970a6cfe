"""What the reader knows as data."""

from __future__ import annotations

import json
from pkgutil import get_data
from typing import Any

SPEC: dict[str, Any] = json.loads(get_data("ircli.specs", "stablehlo_ops.json") or b"")
