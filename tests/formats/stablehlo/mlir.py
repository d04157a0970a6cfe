"""Small modules written by the tests."""

from ircli.formats import ReadOptions, parse_program

MESH = 'sdy.mesh @mesh = <["dp"=2, "tp"=4]>'


def module(body, args="%arg0: tensor<4x8xf32>", results="tensor<4x8xf32>", meshes=""):
    """The body starts on line 4."""
    return f"module @m {{\n{meshes}\nfunc.func public @main({args}) -> ({results}) {{\n{body}\n}}\n}}\n"


def read(text, **options):
    return parse_program(text, "m.mlir", ReadOptions(**options))
