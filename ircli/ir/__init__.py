"""The intermediate representation: values, ops, regions, types, meshes and layouts."""

from ircli.ir.attrs import Attrs, NamedSize, Number, Transfer
from ircli.ir.boxes import Box, Shape
from ircli.ir.builder import Builder, Names, Operand, Sym, trace
from ircli.ir.check import check
from ircli.ir.errors import CheckFailed, IllFormed, InputError, InternalError, IrcliError, Location, suggest
from ircli.ir.factors import Factors, Rule
from ircli.ir.graph import PHASES, Block, Literal, Op, Origin, Value, walk
from ircli.ir.infer import matmul_flops, rule_of
from ircli.ir.layout import REDUCTIONS, Layout
from ircli.ir.mesh import ONE_RANK, Axis, Mesh
from ircli.ir.opdef import REGISTRY, OpDef, Site, lookup
from ircli.ir.program import Input, Output, Piece, Program, Spread, Term
from ircli.ir.rewrite import Rewriter
from ircli.ir.seams import Seam, Strip
from ircli.ir.types import StackType, TensorType, Type, VectorType, with_layout

__all__ = [
    "ONE_RANK", "PHASES", "REDUCTIONS", "REGISTRY", "Attrs", "Axis", "Block", "Box", "Builder", "CheckFailed",
    "Factors", "IllFormed", "Input", "InputError", "InternalError", "IrcliError", "Layout", "Literal",
    "Location", "Mesh", "NamedSize", "Names", "Number", "Op", "OpDef", "Operand", "Origin", "Output", "Piece",
    "Program", "Rewriter", "Rule", "Seam", "Shape", "Site", "Spread",
    "StackType", "Strip", "Sym", "TensorType", "Term", "Transfer",
    "Type", "Value", "VectorType", "check", "lookup", "matmul_flops", "rule_of", "suggest", "trace", "walk",
    "with_layout",
]  # fmt: skip
