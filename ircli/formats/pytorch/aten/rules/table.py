"""The operators that are one ircli op, element by element. They are listed in `specs/aten_ops.json`."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path

from ircli.formats.pytorch.aten.promotion import promote_operands
from ircli.formats.pytorch.aten.registry import lowering
from ircli.ir import OpDef, Operand, Sym, lookup


def _register(name: str, op: OpDef) -> None:
    def unary(x: Sym) -> Sym:
        return op(x)

    def binary(x: Operand, other: Operand) -> Sym:
        return op(*promote_operands(x, other))

    lowering(name)(unary if len(op.operands) == 1 else binary)


_TABLE = Path(import_module("ircli.specs").__path__[0], "aten_ops.json")
for _name, _op in json.loads(_TABLE.read_bytes()).items():
    _register(_name, lookup(_op))
