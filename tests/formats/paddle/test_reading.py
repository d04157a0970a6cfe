"""What the reader keeps of a dump, and what it says about one that it cannot read."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES

import ircli
from ircli.formats import ReadOptions, paddle
from ircli.formats.paddle.params import read_params
from ircli.ir import check_program
from ircli.support.errors import InputError, IrcliWarning

EXPORT = Path(__file__).parent / "fixtures" / "export"
MLP = (SAMPLES / "paddle_mlp.pir").read_text()
X = '(%0) = "pd_op.data" () {name:"x",stop_gradient:[false]} : () -> tensor<4xf32>'
INTS = "tensor<4xi64>"
OUTPUT = '() = "builtin.shadow_output" (%1) {output_name:"y"} : (tensor<4xf32>) -> '


def dump(*lines):
    return "\n".join(["{", *lines, "}"])


def op(name, attrs="", operands="%0", result="%1", type_="tensor<4xf32>"):
    return f'({result}) = "{name}" ({operands}) {{{attrs}}} : () -> {type_}'


def read(text, **options):
    return paddle.read(text, "p.pir", ReadOptions(**options))


def refusal(text, **options):
    with pytest.raises(InputError) as caught:
        read(text, **options)
    return str(caught.value)


def test_layouts_origins_and_names_are_kept():
    program = read(MLP)
    first = program.ops[0]
    assert program.count_ranks() == 2
    assert first.kind.name == "matmul"
    assert repr(first.results[0].type) == "f32[4, 16@d0] on(m0)"
    assert list(map(repr, first.needs)) == ["[-, -] on(m0)", "[-, d0] on(m0)"]
    assert '"pd_op.matmul"' in MLP.split("\n")[first.location.line - 1]
    assert first.origin.module == "MLP.FFN"
    assert [entry.name for entry in program.inputs if not entry.param] == ["x"]
    assert [output.value.name for output in program.outputs] == ["output_0"]


@pytest.mark.parametrize("mapping", ["[0,0]", "[5,-1]", "[0]"])
def test_an_ill_formed_layout_leaves_only_its_mesh(mapping):
    type_ = f"pd_dist.tensor<4x4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:{mapping}>"
    (entry,) = read(dump(op("pd_op.data", 'name:"x"', "", type_=type_))).inputs
    assert repr(entry.value.type) == "f32[4, 4] open on(m0)"


def test_constants_become_literals_and_a_factor_of_one_vanishes():
    def scaled(factor):
        constant = op("pd_op.full", f"dtype:float32,shape:[1],value:{factor}", "", "%2", "tensor<1xf32>")
        program = read(dump(X, constant, op("pd_op.scale", "bias:0,bias_after_scale:true", "%0, %2"), OUTPUT))
        return list(map(repr, program.ops))

    assert scaled(0.5) == ["y = multiply(x, 0.5)"]
    assert scaled(1) == []


def test_a_value_that_stops_gradients_keeps_doing_so():
    program = read(dump(X, op("pd_op.exp", "stop_gradient:[true]"), OUTPUT))
    assert [each.kind.name for each in program.ops] == ["exp", "stop_gradient"]


@pytest.mark.parametrize(("mode", "kept"), [("upscale_in_train", 2), ("downgrade_in_infer", 1)])
def test_training_dropout_and_its_gradient_share_one_mask(mode, kept):
    attrs, wide = f'is_test:false,mode:"{mode}"', "tensor<64xf32>"
    text = dump(
        op("pd_op.data", 'name:"x"', "", "%0", wide),
        op("pd_op.full", "dtype:float32,shape:[1],value:0.5", "", "%2", "tensor<1xf32>"),
        op(
            "pd_op.dropout",
            f"fix_seed:false,seed:0,{attrs}",
            "%0, <<NULL VALUE>>, %2",
            "%1, %3",
            f"{wide}, tensor<64xu8>",
        ),
        op("pd_op.dropout_grad", attrs, "%3, %0, %2", "%4", wide),
        OUTPUT,
        op("builtin.shadow_output", 'output_name:"dx"', "%4", "", ""),
    )
    got = ircli.run(read(text), {"x": np.ones(64, "f4")})
    assert set(got["y"]) == {0, kept}
    np.testing.assert_array_equal(got["dx"], got["y"])


def test_unknown_ops_are_listed_together():
    message = refusal(dump(X, op("pd_op.svd"), op("pd_op.qr", result="%2"), op("pd_op.svd", result="%3")))
    assert message.startswith("p.pir: cannot read 2 kinds of op:")
    assert "svd: 2 times, first at p.pir:3\n  qr: once, at p.pir:4" in message


def test_all_that_is_unsupported_is_listed_in_one_error():
    message = refusal(
        dump(
            X,
            op("pd_op.exp", "base:2"),
            op("pd_op.svd", result="%2"),
            op("pd_op.exp", "base:[[1,2],[3]]", "%1", "%3"),
            op("pd_op.add", "axis:0", "%0, %0", "%4"),
            op("pd_op.reshape", "", "%0, %0", "%5"),
            op("pd_op.reshape", "", "%0, %2", "%6"),  # svd might yield a constant
            op("pd_op.data", 'name:"z"', "", "%7", "tensor<4xc64>"),
            op("dist_op.reshard", "lossy:true", result="%8"),
            op("pd_op.data", 'name:"dynamic"', "", "%9", "tensor<-1xf32>"),
        )
    )
    assert message.split("\n")[1:-1] == [
        "  exp with the unknown attribute 'base': 2 times, first at p.pir:3",
        "  svd: once, at p.pir:4",
        "  add with axis 0: once, at p.pir:6",
        "  reshape with an operand 'shape' that is only known at run time: once, at p.pir:7",
        "  data with the type c64: once, at p.pir:9",
        "  dist_op.reshard with the unknown attribute 'lossy': once, at p.pir:10",
    ]
    assert "unsupported" in message


def test_a_backward_slice_to_minus_one_is_not_guessed_at():
    bounds = [
        op("pd_op.full_int_array", f"dtype:int64,value:[{number}]", "", f"%{index}", "tensor<1xi64>")
        for index, number in enumerate((3, -1, -2), 2)
    ]
    attrs = "axes:[0],decrease_axes:[],none_axes:[],shape:[1],values:[7]"
    assert "ends at -1" in refusal(dump(X, *bounds, op("pd_op.set_value", attrs, "%0, %2, %3, %4"), OUTPUT))


def test_the_ids_that_a_debug_flag_prints_are_passed_over():
    assert len(read(dump(X, op("pd_op.exp").replace('" (', '" [id:12] ('), OUTPUT)).ops) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (op("pd_op.softmax", 'axis:"last"'), "'last' is no value for its 'axis'"),
        (op("pd_op.exp", type_="tensor<5xf32>"), "yields a f32[4], but the dump says it is a f32[5]"),
        (op("pd_op.exp", operands="%7"), "reads %7, which is not defined here"),
        (op("pd_op.exp", result="%0"), "%0 is defined twice"),
        (op("pd_op.add"), "its operand 'y' is missing"),
        (op("pd_op.full", "dtype:int64,shape:[4],value:1.23457e+08", "", type_=INTS), "may have lost digits"),
        (op("pd_op.full", "dtype:int64,shape:[4],value:1e+06", "", type_=INTS), "may have lost digits"),
        (op("pd_op.exp")[:30], "lacks its attributes or its types"),
    ],
)
def test_a_bad_op_is_named_with_its_line(line, cause):
    message = refusal(dump(X, line))
    assert message.startswith("p.pir:3: ")
    assert cause in message


def test_a_factor_of_integers_needs_all_its_digits():
    def scaled(factor):
        constant = op("pd_op.full", f"dtype:float32,shape:[1],value:{factor}", "", "%2", "tensor<1xf32>")
        return dump(X.replace("f32", "i64"), constant, op("pd_op.scale", "bias:0", "%0, %2", type_=INTS), OUTPUT)

    assert "p.pir:4: %1 = scale: the integer 1.23457e+06 may have lost digits" in refusal(scaled("1.23457e+06"))
    assert ircli.run(read(scaled("1234567")), {"x": np.arange(4)})["y"][2] == 2469134


def test_a_call_stack_is_not_written():
    stack = 'op_callstack:["  File \\"/home/user/model.py\\", line 3, in forward"]'
    assert "user" not in ircli.write(read(dump(X, op("pd_op.exp", stack), OUTPUT)), "yaml")


def test_dynamic_sizes_need_a_shape():
    text = (EXPORT / "model.json").read_text()
    assert "--shape x=2,1,4,4" in refusal(text)
    assert "did you mean 'x'?" in refusal(text, shapes={"xx": (2, 1, 4, 4)})
    assert "cannot have the shape [2, 1, 5, 5]" in refusal(text, shapes={"x": (2, 1, 5, 5)})
    program = read(text, shapes={"x": (5, 1, 4, 4)}, fallback_shapes={"x": (7, 1, 4, 4)})
    assert program.outputs[0].value.shape == (5, 3)


@pytest.mark.filterwarnings("error")
def test_only_a_newer_version_is_read_with_a_warning():
    text, shapes = (EXPORT / "model.json").read_text(), {"x": (2, 1, 4, 4)}
    for known in (1, 4):
        assert read(text.replace('"version":4', f'"version":{known}'), shapes=shapes).ops
    with pytest.warns(IrcliWarning, match=r"p\.pir: PIR version 5 is newer than 4.*\[newer-schema\]"):
        assert read(text.replace('"version":4', '"version":5'), shapes=shapes).ops
    changed = text.replace('"version":4', '"version":5').replace('"regions"', '"graphs"')
    assert "PIR version 5 is newer than 4, the last that ircli knows, and its form is unsupported" in refusal(changed)
    assert "not a Paddle program" in refusal(text.replace('"version":4', '"version":null'))


@pytest.mark.parametrize("text", [MLP, (EXPORT / "model.json").read_text()], ids=["printed", "json"])
def test_a_damaged_dump_is_read_well_formed_or_refused_with_a_location(text):
    rng, tokens, refused = random.Random(0), re.findall(r"\w+|\W", text), 0
    for _ in range(300):
        at = rng.randrange(len(tokens))
        rest = rng.choice([[], tokens[at + 1 :], [rng.choice(tokens), *tokens[at + 1 :]]])
        try:
            program = read("".join(tokens[:at] + rest), fallback_shapes={"x": (2, 1, 4, 4)})
        except InputError as error:
            assert error.location.file == "p.pir"
            refused += 1
        else:
            check_program(program)
    assert refused > 100


def test_parameters_need_their_model_and_all_their_bytes(tmp_path):
    params = Path(shutil.copy(EXPORT / "model.pdiparams", tmp_path))
    with pytest.raises(InputError, match="no model file beside it"):
        read_params(params)
    (tmp_path / "model.pir").write_text(MLP)
    with pytest.raises(InputError, match=r"holds 8 tensors, but model\.pir has 4"):
        read_params(params)
    shutil.copy(EXPORT / "model.json", tmp_path)
    params.write_bytes(params.read_bytes()[:-1])
    with pytest.raises(InputError, match="ends in the middle of a tensor"):
        read_params(params)
