"""An export that is known to differ from its model gives the model's result, or a refusal."""

import zipfile

import numpy as np
import pytest

import ircli
from ircli.support.errors import InputError, IrcliWarning

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = np.float32([1, 2]), np.float32([5, 7])
STEP = ["train.loss=out0", "train.optimizer.kind=sgd", "train.optimizer.lr=1"]


class Model(torch.nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.w = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
        for name, member in members.items():
            setattr(self, name, member(self))

    def forward(self, x, y):
        return self.function(self, x, y).sum()


@pytest.fixture
def export(tmp_path):
    def saved(model, *examples, decomposed=False, strict=False, name="model"):
        examples = examples or tuple(torch.ones(2, device=model.w.device) for _ in "xy")
        exported = torch.export.export(model, examples, strict=strict)
        torch.export.save(exported.run_decompositions() if decomposed else exported, tmp_path / f"{name}.pt2")
        return tmp_path / f"{name}.pt2"

    return saved


def run(path, settings=(), weights=None, **given):
    """By way of the text form, which must keep all that guards the result."""
    program = ircli.parse(ircli.write(ircli.load(path, settings=settings)))
    return ircli.run(program, {**ircli.load_tensors(weights or path), "x": X, "y": Y, **given})


def test_an_erased_detach_is_restored(export):
    path = export(Model(lambda m, x, y: m.w * m.w.detach() * x), decomposed=True)
    assert run(path, STEP[:1])["w.grad"].tolist() == [3, 8]


def test_an_erased_no_grad_runs_forward_only(export):
    path = export(Model(lambda m, x, y: m.w * torch.no_grad()(lambda: m.w * 2)()), decomposed=True)
    assert run(path)["out0"] == 50
    with pytest.raises(InputError, match=r"cannot train through this: run_decompositions\(\) erased"):
        run(path, STEP)


def test_an_erased_no_grad_without_a_gradient_in_it_does_no_harm(export):
    path = export(Model(lambda m, x, y: m.w * torch.no_grad()(lambda: x * 2)()), decomposed=True)
    assert run(path, STEP[:1])["w.grad"].tolist() == [2, 4]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return -g


def test_a_custom_function_that_a_strict_export_marks_is_not_trained_through(export):
    path = export(Model(lambda m, x, y: Reversed.apply(m.w) + m.w), strict=True)
    assert run(path)["out0"] == 21
    with pytest.raises(InputError, match="lacks the backward"):
        run(path, STEP)


def test_neighbours_on_which_pytorch_disagrees_with_itself_are_not_trained_through(export):
    path = export(Model(lambda m, x, y: torch.nn.functional.interpolate(m.w[None, None], scale_factor=2.2)))
    assert run(path)["out0"] == 13
    with pytest.raises(InputError, match="other neighbours"):
        run(path, STEP)


def without_examples(path):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist() if "sample_inputs" not in name}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members.items():
            new.writestr(name, data)
    return path


@pytest.mark.parametrize("change", [lambda path: path, without_examples])
def test_one_example_for_two_inputs_runs_on_equal_tensors_only(export, change):
    path = change(export(Model(lambda m, x, y: x - 2 * y), *[torch.ones(2)] * 2))
    assert run(path, y=X)["out0"] == -3
    with pytest.raises(InputError, match="'x' and 'y' are one tensor"):
        run(path)


def test_an_input_that_the_model_ignores_is_its_own(export):
    assert run(export(Model(lambda m, x, y: 2 * y)))["out0"] == 24


class Three(torch.nn.Module):
    def forward(self, ids, mask, labels):
        return ids * mask + labels


def test_the_examples_tell_which_of_several_inputs_is_read_instead(export):
    ids = torch.ones(2)
    path = export(Three(), ids, torch.ones(2), ids)
    assert [(entry.name, entry.aliases) for entry in ircli.load(path).inputs] == [("ids", ("labels",)), ("mask", ())]
    with pytest.raises(InputError, match=r"never reads the input 'ids'[^$]*clone"):
        ircli.load(without_examples(path))


class Nested(torch.nn.Module):
    def forward(self, Batch):
        return Batch["rows"][0] * (2 if Batch["rows"][0].shape[0] % 3 else 5)


def test_a_guard_on_a_tensor_inside_an_argument_is_checked(tmp_path):
    sizes = ({"rows": [{0: torch.export.Dim.AUTO}]},)
    exported = torch.export.export(Nested(), ({"rows": [torch.ones(4)]},), dynamic_shapes=sizes)
    torch.export.save(exported, path := tmp_path / "model.pt2")
    assert ircli.load(path, shapes={"batch_rows_0": (5,)}).ops
    with pytest.raises(InputError, match="break what the export assumes"):
        ircli.load(path, shapes={"batch_rows_0": (6,)})


def with_views(function, kind, first, second):
    memory = torch.arange(8.0).view(2, 4)
    return Model(function, a=lambda m: kind(memory[first]), b=lambda m: kind(memory[second]))


def write(m, x, y):
    m.a.add_(1)
    return m.b


def test_a_write_to_overlapping_buffers_is_refused(export):
    with pytest.raises(InputError, match="writes to a, which overlaps b"):
        ircli.load(export(with_views(write, torch.nn.Buffer, np.s_[:], np.s_[1, 2:])))


def test_buffers_that_only_interleave_may_be_written(export):
    results = run(export(with_views(write, torch.nn.Buffer, np.s_[:, :2], np.s_[:, 2:])))
    assert (results["out0"], results["a"].tolist()) == (18, [[1, 2], [5, 6]])


def test_overlapping_parameters_run_forward_only(export):
    path = export(with_views(lambda m, x, y: m.a * m.b, torch.nn.Parameter, np.s_[0, :2], np.s_[0, 1:3]))
    assert list(run(path).items()) == [("out0", 2)]
    with pytest.raises(InputError, match=r"overlaps [ab] in memory"):
        run(path, STEP)


def tied_layers():
    layer = lambda m: torch.nn.Linear(2, 2, bias=False)  # noqa: E731
    model = Model(lambda m, x, y: m.second(m.first(x)) * m.w, holder=layer, first=layer, second=layer)
    model.second.weight = model.first.weight = model.holder.weight
    return model


def test_a_meta_export_is_tied_again_by_its_modules(export):
    real = export(tied_layers(), name="real")
    with torch.device("meta"):
        model = tied_layers()
    expected, results = run(real, STEP), run(export(model), STEP, weights=real)
    assert {"holder.weight", "first.weight", "second.weight"} < results.keys() == expected.keys()
    assert all(np.array_equal(results[name], expected[name]) for name in results)


def test_a_name_that_may_be_tied_does_not_keep_the_old_weight(export):
    with torch.device("meta"):
        model = Model(lambda m, x, y: m.w * m.v, v=lambda m: m.w)
    with pytest.warns(IrcliWarning, match="w is left out"):
        results = run(export(model), STEP, w=X, v=X)
    assert {name: array.tolist() for name, array in results.items() if name in "wv"} == {"v": [-1, -2]}
