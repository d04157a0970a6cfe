"""Prints a digest of what `partition`, `report` and `verify` give for each case, to compare two commits by `diff`.

    python benchmarks/golden_outputs.py CASE... [--keep FOLDER]

A CASE is a folder with a program.*, perhaps a plan.yaml, and perhaps a case.json with the `args` to pass.
"""

import argparse
import hashlib
import json
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from ircli.cli import run_command


def arguments(case):
    facts, plan = case / "case.json", case / "plan.yaml"
    more = json.loads(facts.read_text()).get("args", []) if facts.exists() else []
    return [next(case.glob("program.*")), *more, *(["--plan", plan] if plan.exists() else [])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path, nargs="+", metavar="CASE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the outputs there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases:
            out = (options.keep or Path(scratch)) / case.parent.name / case.name
            out.mkdir(parents=True)
            commands = {
                "partition": ["--distinct", "-q", "-o", out / "ranks"],
                "report": ["--json"],
                "verify": ["--json", "--checks", "structure,comm,proof"],
            }
            for name, more in commands.items():
                with (out / name).open("w") as file, redirect_stdout(file), redirect_stderr(file):
                    print("exit code", run_command([name, *map(str, arguments(case) + more)]))
            for file in sorted(path for path in out.rglob("*") if path.is_file()):
                print(hashlib.sha256(file.read_bytes()).hexdigest()[:16], file.relative_to(out.parent.parent))


if __name__ == "__main__":
    main()
