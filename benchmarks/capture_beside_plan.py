"""Estimates one job twice: from a capture of samples/capture/llama.py with --fake, and from an export with a plan.

    python benchmarks/capture_beside_plan.py FOLDER [--world 8] [--tokens 8192] [--no-recompute] [--tensors]

The job is Llama-3 8B under FSDP2 in bf16, with one sequence on each rank. FOLDER keeps the capture and the export, and
a later run with the same options uses them again. It needs torch and transformers.
"""

import argparse
import json
import subprocess
import warnings
from pathlib import Path

from measure import IRCLI, ROOT

import ircli
from ircli.report.cost.budgets import tensor_cells

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def captured(folder, world, tokens, recompute):
    ranks = folder / f"capture-{world}-{tokens}{'-recompute' * recompute}"
    if not ranks.exists():
        script = [ROOT / "samples/capture/llama.py", "--size", "8b", "--tp", 1, "--tokens", tokens, "--bf16"]
        command = [IRCLI, "capture", "-q", "--fake", "--world", world, "--ranks", 0, "-o", ranks, *script]
        subprocess.run([*map(str, command), *["--recompute"] * recompute], check=True)
    return ircli.report_cost(ircli.load_all(ranks))


def planned(folder, world, tokens, recompute):
    export, plan = folder / f"export-{world}-{tokens}.pt2", folder / "plan.yaml"
    if not export.exists():
        (folder / "config.json").write_text(json.dumps(CONFIG))
        command = [IRCLI, "export", folder, "-o", export, "--batch", world, "--length", tokens]
        subprocess.run(list(map(str, command)), check=True)
    train = {"loss": "out0", "optimizer": {"kind": "adamw"}, "zero": {"stage": 3, "axis": "dp"}}
    train |= {"precision": "bf16", "overlap": True, "recompute": ["model.layers.*"] * recompute}
    plan.write_text(json.dumps({"mesh": {"dp": world}, "parallel": {"data": "dp"}, "train": train}))
    return ircli.report_cost(ircli.load(export, plan=plan))


def figures(report):
    seconds = {"step": report.estimate.step_time, **report.estimate.spending._asdict()}
    sizes = {"peak": report.peak_memory_bytes, **report.memory}
    return {
        **{f"{name}, s": time for name, time in seconds.items()},
        **{f"{name}, GiB": size / 2**30 for name, size in sizes.items()},
        "tokens per second": report.tokens_per_second,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--world", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tensors", action="store_true", help="list the largest tensors at each peak")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    args.folder.mkdir(parents=True, exist_ok=True)
    reports = [side(args.folder, args.world, args.tokens, args.recompute) for side in (captured, planned)]
    capture, plan = map(figures, reports)
    print(f"{'':20}{'capture':>12}{'plan':>12}{'ratio':>8}")
    for name, own in capture.items():
        print(f"{name:20}{own:12.3f}{plan[name]:12.3f}" + (f"{own / plan[name]:8.2f}" if plan[name] else ""))
    for report in reports if args.tensors else ():
        largest = tensor_cells(report.fullest.memory.list_tensors())[:24]
        print("", *("  ".join(cells[:5]) for cells in largest), sep="\n")


if __name__ == "__main__":
    main()
