"""How long `ircli partition` takes: against importing its libraries, and as programs grow tenfold."""

import sys
import tempfile
from pathlib import Path

from measure import IRCLI, ROOT, compile_package, machine, side_by_side

COMMANDS = [
    ("opt",),
    ("inspect",),
    ("diff", None),  # the program itself
    ("run", "--seed", "0"),
    ("partition", "--all-ranks"),
    ("report",),
    ("verify", "--checks", "structure,comm,proof"),
]


def mlp_stack(ops):
    """Residual MLP layers of five ops each, on pp x dp x tp."""
    layers = ops // 5
    lines = ["ircli 1", "program stack mesh(pp=2, dp=2, tp=2) {", "input h0 : f32[8@dp, 16] at(pp=0)"]
    for n in range(layers):
        at = f"at(pp={2 * n // layers})"
        lines += [f"param up{n} : f32[16, 32@tp] {at}", f"param down{n} : f32[32@tp, 16] {at}"]
    for n in range(layers):
        lines += [f"n{n} = rms_norm(h{n})", f"u{n} = matmul(n{n}, up{n})", f"a{n} = gelu(u{n})"]
        lines += [f"d{n} = matmul(a{n}, down{n})", f"h{n + 1} = add(h{n}, d{n})"]
    return "\n".join([*lines, f"output h{layers}", "}", ""])


def main():
    print(machine())
    compile_package()
    imports = [sys.executable, "-c", "import click, yaml, rich.console"]
    peer, sample = side_by_side([imports, [IRCLI, "partition", ROOT / "samples/prog.yaml", "--rank", 1]], 15)
    print(f"importing click, yaml and rich.console  {peer.seconds:6.3f} s")
    print(f"partitioning the sample                 {sample.seconds:6.3f} s  {sample.seconds / peer.seconds:5.2f}x")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{ops}.ir") for ops in (10_000, 100_000)]
        for file in files:
            file.write_text(mlp_stack(int(file.stem)))
        small, large = side_by_side([[IRCLI, "partition", file, "--rank", 1] for file in files], 3)
    print(f"partitioning 10,000 ops                 {small.seconds:6.3f} s          {small.megabytes:4.0f} MB")
    ratio = large.seconds / small.seconds
    print(f"partitioning 100,000 ops                {large.seconds:6.3f} s  {ratio:5.2f}x  {large.megabytes:4.0f} MB")
    every_command()


def every_command():
    print("ten times the ops, 2,000 to 20,000:")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{ops}.ir") for ops in (2_000, 20_000)]
        for file in files:
            file.write_text(mlp_stack(int(file.stem)))
        for name, *more in COMMANDS:
            commands = [[IRCLI, name, file, *(file if word is None else word for word in more)] for file in files]
            small, large = side_by_side(commands, 3)
            time, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
            print(f"  {name:10}{large.seconds:6.2f} s  {time:5.2f}x the time  {memory:5.2f}x the memory")


if __name__ == "__main__":
    main()
