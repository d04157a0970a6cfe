"""Captures scripts, runs them on real gloo processes, and compares their calls, printed losses and times.

    python benchmarks/capture_beside_gloo.py [--gpu] --world N SCRIPT...

With --gpu the scripts are written for GPUs. The real processes then get capture's stand-in for the accelerator too,
and gloo in place of NCCL, so their time includes that stand-in's.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import ROOT, compile_package, machine

import ircli

sys.path.append(str(ROOT / "tests" / "capture"))
from gloo_peer import ON_GLOO, logged_calls, recorded_calls, run_on_gloo


def timed(run, log):
    """The seconds that it takes, and the losses that it prints."""
    with log.open("w") as file:
        start = time.perf_counter()
        run(stdout=file, stderr=file, cwd=log.parent)
        seconds = time.perf_counter() - start
    return seconds, sorted(map(float, re.findall(r"\bloss:? +(-?\d+\.\d+)", log.read_text())))


def compare(script, world, gpu, folder):
    capture = [sys.executable, "-m", "ircli", "capture", "--world", str(world), "-o", "ranks", script]
    ours, our_losses = timed(lambda **streams: subprocess.run(capture, check=True, **streams), folder / "capture.log")
    logged = [ON_GLOO, folder, *["--gpu"] * gpu, script]
    theirs, losses = timed(lambda **streams: run_on_gloo(logged, world, **streams), folder / "gloo.log")
    if not gpu:  # logging takes time too
        theirs, losses = timed(lambda **streams: run_on_gloo([script], world, **streams), folder / "gloo.log")
    calls = [(recorded_calls(each), logged_calls(folder, each.rank)) for each in ircli.load_all(folder / "ranks")]
    same_calls = all(recorded == real for recorded, real in calls)
    count = sum(len(part) for _, real in calls for part in real)
    error = max((abs(a - b) for a, b in zip(our_losses, losses, strict=True)), default=0)
    print(
        f"{script.parent.name}/{script.name}: {count} calls, {'equal' if same_calls else 'DIFFERENT'}; "
        f"{len(losses)} losses, off by {error:.1g}; {ours:.1f} s against {theirs:.1f} s, {ours / theirs:.2f}x",
        flush=True,
    )
    for recorded, real in calls:
        for a, b in [(a, b) for x, y in zip(recorded, real) for a, b in zip([*x, None], [*y, None]) if a != b][:1]:
            print(f"  first difference: recorded {a}, real {b}")
    return same_calls and error < 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--world", type=int, required=True)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("scripts", nargs="+", type=Path)
    given = parser.parse_args()
    compile_package()
    print(machine())
    agreed = []
    for script in given.scripts:
        with tempfile.TemporaryDirectory() as folder:
            agreed.append(compare(script.resolve(), given.world, given.gpu, Path(folder)))
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
