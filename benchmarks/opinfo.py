"""Sends PyTorch's own operator samples (OpInfo) through the .pt2 reader, and compares values and gradients with eager.

    python benchmarks/opinfo.py [--dtype float32 int8 ...] [--edges] [--most N] [--keep FOLDER] [PATTERN]...

The samples come from the installed package, which needs `pip install torch expecttest` for them. A pattern such as
`nn.functional.*norm` chooses operators. Exits 1 on a wrong value, a wrong gradient or a crash; a refusal is neither.
"""

import argparse
import copy
import io
import logging
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import ircli
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.formats.options import NO_OPTIONS
from ircli.formats.pytorch.archive import Archive
from ircli.formats.pytorch.exported import convert
from ircli.formats.pytorch.weights import read_weight
from ircli.ir import Input, Output, dtypes
from ircli.ir.rewriting.rewriter import builder_for

BATCH = 24  # samples in one export, since an export costs far more than an op in it
LARGEST = 100_000  # elements in a sample
FAULTS = ("wrong value", "wrong gradient", "crash")
UNINITIALISED = ("empty*", "new_empty*")
# PyTorch leaves open which of equal elements a sort names, and whether padding or a masked score hides a NaN.
# A NaN in a grid crashes it.
LEFT_OPEN = {"kinks": ("topk", "*sort"), "not finite": ("topk", "*sort", "*.conv*", "*attention", "*grid_sample*")}
EDGES = {
    "kinks": [0.0, 0.0, 0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 3.0, -3.0, 6.0],
    "not finite": [0.0, 1.0, -1.0, 0.25, -2.5, 4.0, 100.0, -100.0, np.inf, -np.inf, np.nan],
}
TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.float32: 2e-4, torch.float64: 1e-6}


class Sample(torch.nn.Module):
    """One call, whose tensors are the module's parameters and buffers."""

    def __init__(self, function, sample):
        super().__init__()
        self.function, self.text = function, sample.summary()
        self.leaves, self.tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        for index, leaf in enumerate(self.leaves):
            if torch.is_tensor(leaf):
                kind = torch.nn.Parameter if leaf.requires_grad else torch.nn.Buffer
                setattr(self, f"t{index}", kind(leaf.detach().clone()))
                self.leaves[index] = None

    def forward(self):
        leaves = [getattr(self, f"t{index}", leaf) for index, leaf in enumerate(self.leaves)]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return [x for x in pytree.tree_leaves(self.function(first, *args, **kwargs)) if torch.is_tensor(x)]


class Batch(torch.nn.ModuleList):
    def forward(self):
        return [sample() for sample in self]


class Part(Archive):
    """The export of a batch, with the ops and the results of one sample alone."""

    def __init__(self, data):
        super().__init__(data, "sample.pt2")
        self.model, self.places = super().exported_program(), super().tensors()
        self.weights = {name: read_weight(self, at, numpy_dtype(at.dtype)) for name, at in self.places.items()}

    def tensors(self):
        return self.places

    def exported_program(self):
        return self.part

    def program(self, index, results):
        graph, signature = (self.model["graph_module"][key] for key in ("graph", "signature"))
        nodes = [node for node in graph["nodes"] if f",{index}," in node["metadata"].get("nn_module_stack", "")]
        graph = graph | {"nodes": nodes, "outputs": graph["outputs"][results]}
        signature = signature | {"output_specs": signature["output_specs"][results]}
        self.part = self.model | {"graph_module": {"graph": graph, "signature": signature}}
        return convert(self, NO_OPTIONS)


def array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def weights_of(shape):
    """How much each element of a result counts in the loss. Every float type holds them exactly."""
    return np.random.default_rng(0).choice([-1.5, -1, -0.5, 0.5, 1, 2], tuple(shape))


def eager(sample):
    """The results, and each parameter's gradient if PyTorch can give it."""
    sample = copy.deepcopy(sample)
    results = sample()
    terms = [(y * torch.tensor(weights_of(y.shape))).sum() for y in results if y.requires_grad]
    try:
        if terms:
            sum(terms).backward()
    except RuntimeError:
        return results, {}
    return results, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in sample.named_parameters()}


def with_gradients(program):
    """The loss weighs every float result, also one that has no gradient in PyTorch."""
    builder, inputs, loss, given = builder_for(program), [*program.inputs], None, {}
    for output in program.outputs:
        if dtypes.is_float(output.value.dtype) and not output.update:
            y = builder.sym(output.value).astype("f64")
            inputs.append(Input(f"weights.{output.name}", builder.value(y.type)))
            given[inputs[-1].name] = weights_of(y.shape)
            term = (y * builder.sym(inputs[-1].value)).sum(range(y.ndim))
            loss = loss + term if loss else term
    if loss is None:
        return program, {}
    outputs = (*program.outputs, Output("loss", loss.value))
    trained = program.replace(inputs=tuple(inputs), ops=(*program.ops, *builder.ops), outputs=outputs)
    try:
        return ircli.optimize(trained, ["backward:loss=loss"]), given
    except ircli.InputError as error:
        if "does not depend on" not in error.message:
            raise
        return program, {}


def never(got, expected):
    return np.zeros(got.shape, bool)


def excused_value(got, expected):
    """Whether a sum with an infinite term is infinite or NaN hangs on the algorithm."""
    return np.isnan(expected) & np.isinf(got)


def excused_gradient(got, expected):
    return ~np.isfinite(expected)


def difference(got, expected, tolerance, excused):
    """What differs, if anything does."""
    tolerance = max(tolerance, TOLERANCE[expected.dtype]) if expected.is_floating_point() else 0
    got, expected = np.asarray(got), array(expected)
    if got.shape != expected.shape:
        return f"shape {got.shape}, not {expected.shape}"
    if tolerance:
        got, expected = got.astype(float), expected.astype(float)
        finite = np.isfinite(expected)
        scale = max(np.median(np.abs(expected[finite])), 1) if finite.any() else 1
        wrong = ~np.isclose(got, expected, tolerance, tolerance * scale, equal_nan=True)
        wrong &= ~excused(got, expected)
    else:
        wrong = got != expected
    return f"{got[wrong][:3]}, not {expected[wrong][:3]} ({wrong.sum()} of {wrong.size})" if wrong.any() else None


def at_edges(sample, numbers):
    sample, draw = copy.deepcopy(sample), np.random.default_rng(0)
    for tensor in sample.parameters():
        tensor.data.copy_(torch.tensor(draw.choice(numbers, tuple(tensor.shape))))
    return sample


def judge(part, index, results, sample, tolerance, edges):
    """A verdict and its cause."""
    try:
        program, given = part.program(index, results), {}
        if list(sample.parameters()):
            program, given = with_gradients(program)
        variants = {"": sample} | {edge: at_edges(sample, EDGES[edge]) for edge in edges if list(sample.parameters())}
        for edge, variant in variants.items():
            try:
                values, gradients = eager(variant)
            except RuntimeError:  # an edge lies outside the operator's domain
                continue
            changed = {f"{index}.{name}": array(p) for name, p in variant.named_parameters() if edge}
            got = ircli.run(program, part.weights | given | changed)
            for number, value in enumerate(values):
                if cause := difference(got[f"out{number}"], value, tolerance, excused_value if edge else never):
                    return "wrong value", f"{edge} out{number} is {cause}"
            if edge == "not finite" or (edge and any(value.isnan().any() for value in values)):
                continue
            for name, gradient in gradients.items():
                ours = got.get(f"{index}.{name}.grad", np.zeros(gradient.shape))
                if cause := difference(ours, gradient, tolerance, excused_gradient if edge else never):
                    return "wrong gradient", f"{edge} {name}.grad is {cause}"
    except (ircli.InputError, ircli.CheckFailed) as error:
        return "refused", error.message
    except Exception as error:
        return "crash", repr(error)
    return "right", ""


def exports(samples, kept):
    """Archives, each with the samples in it. What PyTorch cannot export comes with None."""
    if not kept or not kept.exists():
        data = io.BytesIO()
        try:
            torch.export.save(torch.export.export(Batch(samples), ()), data)
        except Exception:
            data = io.BytesIO()
        if kept:
            kept.write_bytes(data.getvalue())
    if data := kept.read_bytes() if kept else data.getvalue():
        yield data, samples
    elif len(samples) == 1:
        yield None, samples
    else:
        for half in (0, 1):
            yield from exports(samples[half::2], kept and kept.with_name(f"{kept.name}.{half}"))


def verdicts(op, name, dtype, edges, most, keep):
    """A verdict, a cause and a description for each sample of one operator."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    trained = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
    samples = []
    offered = list(op.sample_inputs("cpu", dtype, requires_grad=trained))
    yield from [("skipped: more than --most", "", "")] * (len(offered) - most)
    for given in offered if len(offered) <= most else random.Random(0).sample(offered, most):
        tensors = [x for x in pytree.tree_leaves((given.input, given.args, given.kwargs)) if torch.is_tensor(x)]
        if any(fnmatch(name, pattern) for pattern in UNINITIALISED):
            yield "skipped: uninitialised memory", "", ""
        elif name == "topk" and given.input.unique().numel() < given.input.numel():
            yield "skipped: the order of ties is left open", "", ""
        elif any(x.layout != torch.strided or x.numel() > LARGEST for x in tensors):
            yield "skipped: sparse or large", "", ""
        else:
            sample = Sample(op.op, given)
            try:
                with Draws() as draws:
                    sample.count = len(copy.deepcopy(sample)())
            except Exception:
                yield "skipped: fails in eager", "", ""
                continue
            if draws.seen or not sample.count:
                yield "skipped: random" if draws.seen else "skipped: yields no tensor", "", ""
            else:
                samples.append(sample)
    edges = [edge for edge in edges if not any(fnmatch(name, pattern) for pattern in LEFT_OPEN[edge])]
    step = -(-len(samples) // 3)
    probe, rest = samples[:: step or 1], [sample for at, sample in enumerate(samples) if at % step]
    batches, any_read = [probe, *(rest[at : at + BATCH] for at in range(0, len(rest), BATCH))], False
    for number, batch in enumerate(filter(None, batches)):
        if number and not any_read:
            yield from [("skipped: the operator is unknown to the reader or to export", "", "")] * len(batch)
            continue
        for data, members in exports(batch, keep and keep / f"{name}-{dtype}-{number}"):
            part, start = data and Part(data), 0
            for index, sample in enumerate(members):
                results = slice(start, start := start + sample.count)
                verdict, cause = (
                    judge(part, index, results, sample, TOLERANCE.get(dtype, 0), edges)
                    if part
                    else ("skipped: PyTorch cannot export it", "")
                )
                # A refusal without a reason is of the operator itself.
                any_read |= bool(part) and not re.search(r"^  \S+: ", cause, re.MULTILINE)
                yield verdict, cause, sample.text


class Draws(torch.utils._python_dispatch.TorchDispatchMode):
    """Sees whether a call draws random numbers."""

    seen = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in function.tags else None
        result = function(*args, **kwargs or {})
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--edges", action="store_true", help="also run each sample on zeros, ties, infinities and NaN")
    parser.add_argument("--most", type=int, default=100, help="samples of one operator; some have thousands")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the exports here for the next run")
    args = parser.parse_args()
    warnings.simplefilter("ignore"), logging.disable(logging.CRITICAL), torch.set_num_threads(1)
    if keep := args.keep and args.keep / str(args.most):
        keep.mkdir(parents=True, exist_ok=True)
    counts, operators = Counter(), defaultdict(set)
    for dtype in (getattr(torch, name) for name in args.dtype):
        for op in op_db:
            name = ".".join(filter(None, [op.name, op.variant_test_name]))
            if dtype in op.supported_dtypes("cpu") and any(fnmatch(name, pattern) for pattern in args.patterns):
                for verdict, cause, text in verdicts(op, name, dtype, list(EDGES) * args.edges, args.most, keep):
                    counts[verdict] += 1
                    operators[verdict].add(name)
                    if verdict in FAULTS:
                        print(f"{verdict}: {name} {dtype}: {cause}\n    {text:.300}", flush=True)
    for verdict, count in sorted(counts.items()):
        names = sorted(operators[verdict])
        listed = f": {', '.join(names)}" if verdict != "right" and len(names) < 40 else ""
        print(f"{count:6} {verdict}, of {len(names)} operators{listed}")
    return int(not counts["right"] or any(counts[verdict] for verdict in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
