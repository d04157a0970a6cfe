"""What a `.pt2` file brings beside its ops, and how bad ones are refused. No test here needs torch."""

import gzip
import json
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES, checked_ranks, collectives

import ircli
from ircli.formats.pytorch.nodes import origin_of
from ircli.formats.tensors import load_tensors
from ircli.ir import Origin
from ircli.support.errors import InputError, IrcliWarning, Location

FIXTURES = Path(__file__).with_name("fixtures")
TIED, DYNAMIC = FIXTURES / "tied.pt2", FIXTURES / "dynamic.pt2"
IDS = np.array([[0, 5], [2, 2]])


def changed(tmp_path, member, change, source=TIED):
    """A copy of a fixture in which `change` has edited a JSON member, or replaced any other."""
    path = tmp_path / "model.pt2"
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(member) and callable(change):
                change(content := json.loads(data))
                data = json.dumps(content)
            new.writestr(name, change if name.endswith(member) and not callable(change) else data)
    return path


def node(model, target):
    return next(node for node in model["graph_module"]["graph"]["nodes"] if target in node["target"])


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "ircli", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["tied", "tied_decomposed"])
def test_weights_buffers_and_outputs(name):
    path = FIXTURES / f"{name}.pt2"
    program, weights = ircli.load(path), load_tensors([path])
    inputs = {entry.name: entry for entry in program.inputs}
    assert inputs["embed.weight"].aliases == ("head.weight",)
    assert [name for name in inputs if not inputs[name].param] == ["ids"]
    assert [name for name in inputs if inputs[name].stop_gradient] == ["frozen", "half_precision", "seen"]

    results = ircli.run(program, {**weights, "ids": IDS})
    hidden = weights["embed.weight"][IDS]
    for layer in ("layers.1", "layers.2"):
        hidden = hidden @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]
    assert list(results) == ["out0", "out2", "out3", "out4", "seen"]
    np.testing.assert_allclose(results["out0"], hidden @ weights["head.weight"].T, atol=1e-5)
    assert results["out2"].tolist() == [[5 * 1.5, 9 * -2], [6 * 1.5, 10 * -2], [7 * 1.5, 11 * -2]]
    assert results["seen"] == 12
    assert set(results["out3"]) == {0, 2} and (results["out3"] != results["out4"]).any()


@pytest.mark.parametrize("name", ["tied", "tied_decomposed"])
def test_a_linear_layer_is_one_product_of_the_unflattened_operand(name):
    ops = [op for op in ircli.load(FIXTURES / f"{name}.pt2").ops if op.origin.module]
    assert [(op.kind.name, op.origin.module) for op in ops] == [
        ("embedding", "embed"),
        *(("linear", layer) for layer in ("layers.1", "layers.2", "head")),
    ]
    assert {op.origin.location.file for op in ops} == {"make_fixtures.py"}


@pytest.mark.parametrize(
    ("stack", "module"),
    [
        ("L__self__,,m.Model", ""),
        ("L__self__,,m.Model;L__self__a.0@1,a.0,m.Layer", "a.0"),
        ("L__self__a,a,m.Layer;G__f,G['m'].f,m.Function", "a"),
        ("L__self__,,m.Model;L__self__a.slice(2, None, 3).1,a.slice(2, None, 3)._modules.1,m.Layer", "a.5"),
    ],
)
def test_origin_without_a_stack_trace(stack, module):
    assert origin_of({"nn_module_stack": stack}, Location("m.pt2", 7)) == Origin(Location("m.pt2", 7), module)


def test_the_line_is_the_innermost_outside_torch():
    files = ["train.py", "env/site-packages/transformers/model.py", "env/site-packages/torch/nn/linear.py"]
    trace = "".join(f'  File "{file}", line {line}, in forward\n    code\n' for line, file in enumerate(files, 1))
    assert origin_of({"stack_trace": trace}, Location("m.pt2", 7)).location == Location("transformers/model.py", 2)


@pytest.mark.parametrize("file", ["/home/ann/net/model.py", "C:\\Users\\ann\\model.py"])
def test_the_line_holds_no_folder_of_the_exporter(file):
    files = [file, "C:\\env\\Lib\\site-packages\\torch\\nn\\linear.py", "/home/ann/pytorch/torch/nn/linear.py"]
    trace = "".join(f'  File "{file}", line 3, in forward\n' for file in files)
    assert origin_of({"stack_trace": trace}, Location("m.pt2", 7)).location == Location("model.py", 3)


def test_one_example_tensor_for_two_inputs_makes_them_one():
    assert [(entry.name, entry.aliases) for entry in ircli.load(FIXTURES / "same_example.pt2").inputs] == [
        ("x", ("y",))
    ]


def test_a_meta_export_keeps_its_ties_and_has_no_weights():
    with pytest.warns(IrcliWarning, match=r"layers\.0\.\w+ is left out"):
        program = ircli.load(FIXTURES / "meta.pt2")
    assert {entry.name: entry.aliases for entry in program.inputs if entry.aliases} == {
        "embed.weight": ("head.weight",)
    }
    assert not load_tensors([FIXTURES / "meta.pt2"])


def test_a_plan_may_name_a_tied_table_by_either_name(tmp_path):
    (tmp_path / "plan.yaml").write_text("mesh: {dp: 2, tp: 2}\nshard: {ids: [dp, null], head.weight: [tp, null]}")
    program = ircli.load(TIED, plan=tmp_path / "plan.yaml")
    assert collectives(checked_ranks(program)[0]) == {"all_reduce tp": 1}


def test_the_graph_needs_neither_numpy_nor_the_weights(tmp_path):
    path = changed(tmp_path, "weight_1", b"short")
    script = f"import ircli, sys; ircli.load({str(path)!r}); sys.exit('numpy' in sys.modules or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(InputError, match="damaged"):
        load_tensors([path])["embed.weight"]


def test_gzip(tmp_path):
    (tmp_path / "tied.pt2.gz").write_bytes(gzip.compress(TIED.read_bytes()))
    assert ircli.write(ircli.load(tmp_path / "tied.pt2.gz"), origins=False) == ircli.write(
        ircli.load(TIED), origins=False
    )


def test_dynamic_sizes_come_from_shapes_or_tensors(tmp_path):
    x, y = np.arange(10, dtype="f4").reshape(5, 2), np.ones((7, 2), "f4")
    np.savez(tmp_path / "in.npz", x=x, y=y)
    for options in ({"shapes": {"x": x.shape, "y": y.shape}}, {"inputs": [tmp_path / "in.npz"]}):
        results = ircli.run(ircli.load(DYNAMIC, **options), {"x": x, "y": y})
        np.testing.assert_allclose(results["out0"], (x + 1).reshape(10, 1) / 5**0.5, rtol=1e-6)
        assert results["out1"] == 2


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"'x' has the dynamic shape \[\?, 2\]\n.*--shape x=4,2"),
        ({"x": (5, 3), "y": (7, 2)}, r"the export fixes \[5, 2\]"),
        ({"x": (5,), "y": (7, 2)}, r"the export fixes \[\?, 2\]"),
        ({"x": (17, 2), "y": (20, 2)}, "is 17, but the export holds from 3 to 16"),
        ({"x": (5, 2), "y": (4, 2)}, "break what the export assumes"),
        ({"z": (1,)}, "no such input"),
    ],
)
def test_sizes_that_do_not_fit(shapes, message):
    with pytest.raises(InputError, match=message):
        ircli.load(DYNAMIC, shapes=shapes)


def test_a_guard_that_cannot_be_checked_allows_the_sizes_of_the_example_only(tmp_path):
    path = changed(tmp_path, "model.json", lambda model: model.update(guards_code=["odd(L['x'].size()[0])"]), DYNAMIC)
    assert ircli.load(path, shapes={"x": (4, 2), "y": (6, 2)}).ops
    with pytest.raises(InputError, match="cannot check what the export assumes"):
        ircli.load(path, shapes={"x": (5, 2), "y": (6, 2)})


def test_one_error_lists_all_that_cannot_be_read():
    done = command("opt", FIXTURES / "unreadable.pt2")
    assert (done.returncode, done.stdout, done.stderr.count("error:")) == (2, "", 1)
    for part in (
        "aten::lgamma.default: 2 times, first at make_fixtures.py:",
        "aten::nonzero.default where the size of its result depends on data: once",
        "aten::embedding.default with scale_grad_by_freq",
        "aten::item.default where a number that depends on data is used",
        "a write through a view whose elements may overlap",
        "a write, hidden from autograd, to a tensor that has a gradient",
        "--load",
    ):
        assert part in done.stderr
    assert len(ircli.inspect(FIXTURES / "unreadable.pt2").unsupported) == 6
    assert ircli.inspect(DYNAMIC).unsupported == []


def test_an_unknown_argument_is_refused(tmp_path):
    extra = {"name": "transposed", "arg": {"as_bool": True}}
    path = changed(tmp_path, "model.json", lambda model: node(model, "linear")["inputs"].append(extra))
    with pytest.raises(InputError, match=r"aten::linear.default with the argument `transposed`: once"):
        ircli.load(path)


def test_a_result_of_another_type_is_refused(tmp_path):
    path = changed(tmp_path, "model.json", lambda m: m["graph_module"]["graph"]["tensor_values"]["mul"].update(dtype=8))
    with pytest.raises(InputError, match=r"PyTorch yields f64\[3, 2\], since its lowering yields f32\[3, 2\]"):
        ircli.load(path)


def test_an_erased_no_grad_is_refused_in_training():
    program = ircli.load(FIXTURES / "detach_decomposed.pt2")
    assert ircli.run(program, {"x": np.ones((4, 2)), "weight": np.ones(2)})["out0"].sum() == 16
    text = ircli.write(program).replace("  output", "  loss = sum(mul_2)\n  output")
    with pytest.raises(InputError, match=r"cannot train through this: run_decompositions\(\) erased"):
        ircli.optimize(ircli.parse(text), ["backward:loss=loss"])


def test_a_plugin_adds_an_operator(tmp_path):
    x = np.arange(8, dtype="f4").reshape(4, 2)
    np.savez(tmp_path / "in.npz", x=x)
    run = ("run", FIXTURES / "plugged.pt2", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert command(*run).returncode == 2
    assert command(*run, "--load", SAMPLES / "aten_plugin.py").returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["out0"], x * np.log(x + 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("model.json", lambda model: model["schema_version"].update(major=9), r"schema 9\.20, which is newer"),
        ("model.json", lambda model: model["schema_version"].update(major=7), r"schema 7\.20, which is older"),
        ("archive_version", b"1", "archive version 1, which is newer"),
        ("model.json", b"{", "damaged"),
        ("model.json", lambda model: model["graph_module"].pop("signature"), "damaged: it lacks 'signature'"),
        ("model.json", lambda model: node(model, "linear")["outputs"].clear(), "damaged"),
    ],
)
def test_bad_archives(tmp_path, member, change, message):
    with pytest.raises(InputError, match=rf"model\.pt2: .*{message}"):
        ircli.load(changed(tmp_path, member, change))


@pytest.mark.parametrize("kind", ["weights", "constants"])
def test_an_archive_with_pickled_tensors_is_old_and_not_damaged(tmp_path, kind):
    with zipfile.ZipFile(TIED) as new, zipfile.ZipFile(tmp_path / "old.pt2", "w") as old:
        for name in new.namelist():
            old.writestr(name.replace(f"model_{kind}_config.json", "model.pt"), new.read(name))
    for load in (ircli.load, ircli.load_tensors):
        with pytest.raises(InputError, match=rf"all its {kind} in one pickle, which is older.*\n.*export the model"):
            load(tmp_path / "old.pt2")


def test_an_archive_of_the_first_layout_is_old(tmp_path):
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as old:
        old.writestr("serialized_exported_program.json", "{}")
    with pytest.raises(InputError, match="older than ircli reads"):
        ircli.load(tmp_path / "old.pt2")


def test_a_newer_minor_schema_is_read_with_a_warning(tmp_path):
    with pytest.warns(IrcliWarning, match=r"8\.99 is newer"):
        assert ircli.load(changed(tmp_path, "model.json", lambda model: model["schema_version"].update(minor=99))).ops


def test_a_checkpoint_is_told_from_an_export(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    with pytest.raises(InputError, match=r"torch\.export\.save"):
        ircli.load(tmp_path / "model.pt")


def test_a_pickled_weight_is_left_alone(tmp_path):
    path = changed(tmp_path, "weights_config.json", lambda c: c["config"]["frozen"].update(use_pickle=True))
    assert set(load_tensors([TIED])) - set(load_tensors([path])) == {"frozen"}


def test_the_docs_give_the_share_of_core_aten():
    script = runpy.run_path(str(SAMPLES.parent / "docs" / "make_aten_coverage.py"))
    assert script["PAGE"].read_text() == script["page"](), "run docs/make_aten_coverage.py"
