"""A line that differs from an earlier one only in its names is a copy of it, unless its operands say more."""

import pytest
from formats.stablehlo.mlir import module, read

import ircli
from ircli.formats.stablehlo.templates import Templates

F, I = "tensor<4x8xf32>", "tensor<2xi32>"  # noqa: E741
ARGS = f"%x: {F}, %y: {F}, %i: {I}, %flat: tensor<32xf32>, %row: tensor<8xf32>"
OPERANDS = f"""
%one = stablehlo.constant dense<1.0> : {F}
%zero = stablehlo.constant dense<0.0> : {F}
%two = stablehlo.constant dense<2.0> : {F}
%viewed = stablehlo.reshape %flat : (tensor<32xf32>) -> {F}
%repeated = stablehlo.broadcast_in_dim %row, dims = [1] : (tensor<8xf32>) -> {F}
%made = stablehlo.negate %x : {F}
%a = stablehlo.constant dense<[1, 2]> : {I}
%b = stablehlo.constant dense<[5, 7]> : {I}
"""
FLOATS = ["%x", "%y", "%one", "%zero", "%two", "%viewed", "%repeated", "%made"]


@pytest.mark.parametrize(
    ("line", "result", "operands"),
    [
        (f"stablehlo.multiply {{}}, {{}} : {F}", F, FLOATS),
        (f"stablehlo.add {{}}, {{}} : {F}", F, FLOATS),
        (f"stablehlo.add {{}}, {{}} : {I}", I, ["%i", "%a", "%b"]),
        (f"stablehlo.reshape {{}} : ({F}) -> tensor<32xf32>", "tensor<32xf32>", FLOATS),
        (f"stablehlo.transpose {{}}, dims = [1, 0] : ({F}) -> tensor<8x4xf32>", "tensor<8x4xf32>", FLOATS),
    ],
)
def test_copies_are_what_the_lowering_gives(line, result, operands, monkeypatch):
    uses = [line.format(first, second) for first in operands for second in operands] * 2
    names, types = ", ".join(f"%{n}" for n in range(len(uses))), ", ".join([result] * len(uses))
    body = OPERANDS + "".join(f"%{n} = {use}\n" for n, use in enumerate(uses)) + f"return {names} : {types}"
    lowered, record = [], Templates._record
    monkeypatch.setattr(Templates, "_record", lambda *given: lowered.append(None) or record(*given))
    copied = ircli.write(read(module(body, ARGS, types)))
    assert len(lowered) < len(uses) + 8
    monkeypatch.setattr(Templates, "stamp", lambda self, use, operands, lower: lower())
    assert copied == ircli.write(read(module(body, ARGS, types)))
