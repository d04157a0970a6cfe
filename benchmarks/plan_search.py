"""Times `ircli plan` on a large model beside one `report` of a release, and measures how good composed figures are.

    python benchmarks/plan_search.py FOLDER --devices N [--release IRCLI] [--repeats 3] [--accuracy]

FOLDER has a program.pt2, and a plan.yaml for the report. With --accuracy, each plan that is listed with composed
figures is also costed in full.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from measure import IRCLI, compile_package, machine, side_by_side


def ask(*arguments):
    return json.loads(subprocess.run([IRCLI, *map(str, arguments), "--json"], check=True, capture_output=True).stdout)


def print_accuracy(program, devices, folder):
    found, errors = ask("plan", program, "--devices", devices), []
    print(f"{found['considered']:,} plans; the best is {'' if found['proved'] else 'not '}proved")
    for entry in (each for each in found["plans"] if not each["costed_in_full"]):
        (folder / "plan.yaml").write_text(json.dumps(entry["plan"]))
        report = ask("report", program, "--plan", folder / "plan.yaml")
        errors.append([abs(entry[key] / report[key] - 1) for key in ("step_time_s", "peak_memory_bytes")])
    for name, each in zip(("time", "memory"), zip(*errors)):
        mean = statistics.mean(each)
        print(f"composed {name} of {len(each)} plans: off by a mean of {mean:.1%}, and at most {max(each):.1%}")


def print_times(program, devices, release, repeats, folder):
    search = [IRCLI, "plan", program, "--devices", devices, "--html", folder / "plans.html"]  # exits 0 only if proved
    report = [release, "report", program, "--plan", program.with_name("plan.yaml")]
    ours, theirs = side_by_side([search, report], repeats)
    print(re.search(r"[\d,]+ plans on", (folder / "plans.html").read_text())[0], f"{devices:,} devices")
    for what, (seconds, megabytes) in (("one report of the release", theirs), ("the search and the proof", ours)):
        print(f"{what:26}{seconds:6.1f} s {seconds / theirs.seconds:6.2f}x {megabytes:5.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, required=True)
    parser.add_argument("--release", metavar="IRCLI")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--accuracy", action="store_true")
    options = parser.parse_args()
    print(machine())
    compile_package()
    with tempfile.TemporaryDirectory() as folder:
        if options.release:
            print_times(options.folder / "program.pt2", options.devices, options.release, options.repeats, Path(folder))
        if options.accuracy:
            print_accuracy(options.folder / "program.pt2", options.devices, Path(folder))


if __name__ == "__main__":
    main()
