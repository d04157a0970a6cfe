"""MLIR gives no meaning to lines or spaces, so a module reads the same however it is laid out."""

import random
import re

import numpy as np
import pytest
from formats.stablehlo.jax_fixtures import Fixture
from formats.stablehlo.mlir import MESH, module, read

import ircli
from ircli.support.errors import InputError

T = "tensor<2xf32>"
STRING = r'"(?:[^"\\\n]|\\.)*"'
TOKEN = rf"{STRING}|#(?:sdy|stablehlo)[\w.]*<|->|\d+\.\d*(?:[eE][-+]?\d+)?|[%#@^!]?[\w.$]+|\S"
LAYOUTS = {
    "one line": lambda text, rng: re.sub(r"\s+", " ", text),
    "wrapped": lambda text, rng: re.sub(f"({STRING})| ", lambda found: found[1] or rng.choice("        \n"), text),
    "tight": lambda text, rng: re.sub(rf"({STRING})| +(?=[^\w \n])|(?<=[^\w \n]) +", r"\1", text),
    "loose": lambda text, rng: "".join(
        token + rng.choice([" "] * 12 + ["\n", "\t", " // {\n"]) for token in re.findall(TOKEN, text)
    ),
}


def content(program):
    return [
        (op.kind, op.attrs, [value.type for value in op.results], op.origin.module, op.origin.phase)
        for op in program.walk()
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["attention_step", "control", "reductions", "drawn_convolution_1", "drawn_scatter_1"])
def test_the_layout_changes_nothing(name, layout):
    for text in Fixture(name).texts.values():
        assert content(read(LAYOUTS[layout](text, random.Random(name)))) == content(read(text))


def doubled(text):
    return ircli.run(read(text), {"arg0": np.float32([1, 2])})["out0"].tolist() == [2, 4]


def main(body, type_=T):
    return f"func.func @main(%arg0: {type_}) -> {type_} {{\n{body}\nreturn %0 : {type_}\n}}\n"


ADD = f"%0 = stablehlo.add %arg0, %arg0 : {T}"


@pytest.mark.parametrize(
    "text",
    [
        f"{MESH}\n{main(ADD)}",
        f"// a comment\n{main(ADD)}// another",
        f"!t = {T}\n{main(ADD.replace(T, '!t'), '!t')}",
        main(f"%a:1 = stablehlo.add %arg0, %arg0 : {T}\n%0 = stablehlo.abs %a#0 : {T}"),
        main(f"{ADD.replace('%0', '%a')}\n{ADD}\nloc(unknown)"),
        f"#loc1 = loc(unknown)\n{main(ADD.replace('%0', '%a') + ' loc(#loc1)')}".replace(
            "\nreturn", f"\n{ADD.replace('%0', '%b')} loc(#loc1) {ADD} loc(#loc1)\nreturn"
        ),
    ],
)
def test_other_spellings(text):
    assert doubled(text)


def test_an_attribute_may_have_an_alias():
    compare = (
        '%0 = "stablehlo.compare"(%arg0, %arg1) {comparison_direction = #stablehlo<comparison_direction LT>, '
        "compare_type = #total} : (tensor<f32>, tensor<f32>) -> tensor<i1>\nreturn %0 : tensor<i1>"
    )
    text = module(compare, "%arg0: tensor<f32>, %arg1: tensor<f32>", "tensor<i1>")
    with pytest.raises(InputError, match="the attribute #total is not defined"):
        read(text)
    program = read(f"#total = #stablehlo<comparison_type TOTALORDER>\n{text}")
    assert ircli.run(program, {"arg0": np.float32(-0.0), "arg1": np.float32(0)})["out0"]


def test_an_op_without_its_type_does_not_take_in_the_next():
    with pytest.raises(InputError, match="':' and the op's type"):
        read(main(f"%a = stablehlo.abs %arg0\n{ADD}"))


@pytest.mark.parametrize(
    "loc",
    [
        '"jit(f)/mlp/add"("/home/user/model.py":7:1)',
        r'"jit(f)/mlp/add[source=/home/user/a.py]"("C:\\Users\\user\\model.py":7:1)',
        'fused["/home/user/a.py", "jit(f)/mlp/add"("/home/user/model.py":7:1)]',
    ],
)
def test_no_folder_of_the_exporter_is_written(loc):
    program = read(main(f"{ADD} loc({loc})"))
    assert (program.ops[0].origin.location[:2], program.ops[0].origin.module) == (("model.py", 7), "mlp")
    assert "user" not in ircli.write(program, "yaml") + ircli.write(program, "text")
