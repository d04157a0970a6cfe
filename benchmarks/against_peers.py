"""Times ircli beside Paddle and XLA on a 32-layer Llama, and beside another ircli on large plans.

    python benchmarks/against_peers.py [--paddle PYTHON] [--jax PYTHON] [--large FOLDER --release IRCLI]

PYTHON is an interpreter that has the peer. Each peer dumps the program that ircli then reads. FOLDER holds
llama3_8b, llama3_70b and llama3_405b, each with a program.pt2 and a plan.yaml. IRCLI is the command of a release.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from measure import IRCLI, ROOT, compile_package, machine, once, side_by_side

PEERS = ROOT / "benchmarks" / "peers"


def row(what, measured, peer=None):
    ratio = f"{measured.seconds / peer:6.2f}x" if peer else " " * 7
    print(f"{what:58}{measured.seconds:7.2f} s {ratio} {measured.megabytes:6.0f} MB", flush=True)


def phases(*command):
    lines = subprocess.run([*map(str, command), "--timings", "-q"], capture_output=True, text=True).stderr.splitlines()
    seconds = {name: float(figure) for name, figure, _ in (line.rsplit(None, 2) for line in lines[:-1])}
    dearest = sorted(seconds, key=seconds.get, reverse=True)[:5]
    print("    " + ", ".join(f"{name} {seconds[name]:.2f}" for name in dearest), flush=True)


def paddle(python, folder, repeats):
    dump, passes, runs = folder / "llama.pir", [], []
    ours = [IRCLI, "partition", dump, "--all-ranks", "-o", folder / "ranks"]
    for _ in range(repeats):
        peer = [python, PEERS / "paddle_peer.py", "--layers", "32", "--dump", dump]
        report = json.loads(subprocess.run(peer, check=True, capture_output=True).stdout.splitlines()[-1])
        passes.append(report["cpu_s"]["passes"])
        runs += side_by_side([ours], 1)
    print(f"{'Paddle: its partitioning passes alone, one rank':58}{statistics.median(passes):7.2f} s")
    row("ircli: read, partition, report and write, all 8 ranks", sorted(runs)[repeats // 2], statistics.median(passes))
    phases(*ours)


def xla(python, folder, repeats):
    dump, passes, runs = folder / "llama.mlir", [], []
    ours = [IRCLI, "partition", dump, "--rank", 1, "-o", folder / "rank.ir"]
    for _ in range(repeats):
        peer = [python, PEERS / "jax_peer.py", "--layers", "32", "--dump", dump]
        report = json.loads(subprocess.run(peer, check=True, capture_output=True).stdout)
        passes.append(report["shardy_wall_s"] + report["spmd_wall_s"])
        runs += side_by_side([ours], 1)
    print(f"{'XLA: its propagation and partitioning passes alone':58}{statistics.median(passes):7.2f} s")
    row("ircli: read, partition and write, one rank", sorted(runs)[repeats // 2], statistics.median(passes))
    phases(*ours)


def start_up(release):
    sample = ["partition", ROOT / "samples/prog.yaml", "--rank", 1]
    commands = {"partition the sample": sample, "partition the sample -q": [*sample, "-q"], "--help": ["--help"]}
    for what, arguments in commands.items():
        ours, released = side_by_side([[IRCLI, *arguments], [release, *arguments]], 21)
        row(what, ours, released.seconds)


def large(folder, release, scratch, repeats):
    def arguments(name, model, *more):
        return [name, folder / model / "program.pt2", "--plan", folder / model / "plan.yaml", *more]

    def compare(what, ours, theirs=None):
        measured, released = side_by_side([[IRCLI, *ours], [release, *(theirs or ours)]], repeats)
        row(what, measured, released.seconds)

    checks = ("--checks", "structure,comm,proof")
    for model in ("llama3_8b", "llama3_70b", "llama3_405b"):
        compare(f"verify {model}", arguments("verify", model, *checks))
        compare(f"report {model}", arguments("report", model))
    verify = [IRCLI, *arguments("verify", "llama3_405b", *checks)]
    many, few = side_by_side([verify, [*verify, "--mesh", "dp=1"]], repeats)
    row("verify llama3_405b on 128 ranks", few)
    print(f"8,192 ranks against 128: {many.seconds / few.seconds:.2f}x")
    commands = []
    for index, ircli in enumerate((IRCLI, release)):  # each verifies its own files
        ranks = ("--mesh", "dp=2", scratch / f"ranks{index}")
        once([ircli, *arguments("partition", "llama3_70b", "--all-ranks", *ranks[:2], "-o", ranks[2])])
        commands.append(arguments("verify", "llama3_70b", *ranks, *checks))
    compare("verify the 64 rank files of llama3_70b", *commands)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paddle", metavar="PYTHON")
    parser.add_argument("--jax", metavar="PYTHON")
    parser.add_argument("--large", metavar="FOLDER", type=Path)
    parser.add_argument("--release", metavar="IRCLI", default=IRCLI)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    compile_package()
    with tempfile.TemporaryDirectory() as folder:
        if options.paddle:
            paddle(options.paddle, Path(folder), options.repeats)
        if options.jax:
            xla(options.jax, Path(folder), options.repeats)
        if options.large:
            start_up(options.release)
            large(options.large, options.release, Path(folder), options.repeats)


if __name__ == "__main__":
    main()
