"""The intermediate representation: values, ops, regions, types, meshes and layouts."""

from ircli.ir.attrs import Attrs, NamedSize, Number, Transfer
from ircli.ir.boxes import Box, Shape
from ircli.ir.builder import Builder, Names, trace
from ircli.ir.factors import Factors, Rule, Seam, Strip
from ircli.ir.graph import PHASES, Block, Literal, Op, Origin, Value, walk
from ircli.ir.index_maps import IndexMap
from ircli.ir.layout import REDUCTIONS, Layout
from ircli.ir.mesh import ONE_RANK, Axis, Mesh
from ircli.ir.op_rules import matmul_flops, rule_of
from ircli.ir.opdef import REGISTRY, OpDef, Site, lookup
from ircli.ir.program import ClassAxis, Input, Output, Program, Shard, Term
from ircli.ir.rewriting.rewriter import Rewriter
from ircli.ir.sym import Operand, Sym
from ircli.ir.types import StackType, TensorType, Type, VectorType, with_layout
from ircli.ir.well_formed import check_program
from ircli.support.errors import IllFormed

__all__ = [
    "ONE_RANK",
    "PHASES",
    "REDUCTIONS",
    "REGISTRY",
    "Attrs",
    "Axis",
    "Block",
    "Box",
    "Builder",
    "ClassAxis",
    "Factors",
    "IllFormed",
    "IndexMap",
    "Input",
    "Layout",
    "Literal",
    "Mesh",
    "NamedSize",
    "Names",
    "Number",
    "Op",
    "OpDef",
    "Operand",
    "Origin",
    "Output",
    "Program",
    "Rewriter",
    "Rule",
    "Seam",
    "Shape",
    "Shard",
    "Site",
    "StackType",
    "Strip",
    "Sym",
    "TensorType",
    "Term",
    "Transfer",
    "Type",
    "Value",
    "VectorType",
    "check_program",
    "lookup",
    "matmul_flops",
    "rule_of",
    "trace",
    "walk",
    "with_layout",
]  # fmt: skip
