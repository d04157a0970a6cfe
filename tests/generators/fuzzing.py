"""Feeds damaged files to a reader: `python tests/generators/fuzzing.py TARGET SECONDS [FIRST_CASE]`.

A file must be refused with one short, located message, or else give well-formed programs that ircli can write, read
again, partition and verify. A case depends on its number alone. The files of each kind of fault are kept.
"""

import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # when run as a script, for the helpers in tests/

from fuzzing_seeds import TARGETS
from mutations import mutated

import ircli
from ircli.ir import check_program

CPU_SECONDS = 3  # for one case
ADDRESS_SPACE = 2 << 30
LONGEST_LINE = 3000


class TooSlow(BaseException):
    """No Exception, so that no reader takes it for bad input."""


@contextmanager
def alarm(seconds):
    def ring(*_):
        raise TooSlow

    before = signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def check_sound(program):
    check_program(program)
    text = ircli.write(program, origins=False)
    for form in ("text", "yaml"):
        again = ircli.parse(ircli.write(program, form))
        assert ircli.write(again, origins=False) == text, f"the {form} form reads back differently"


def use(programs):
    """What the commands would do next. They may still refuse."""
    program = programs[0]
    if program.count_ranks() > 16:
        return
    if program.rank is not None:
        ircli.verify_ranks(programs)
        return
    ircli.partition(program, [0], verify_each=True)
    sizes = [tensor.size for value in program.values() for tensor in value.type.tensors]
    if sum(sizes) < 50_000 and not any(op.kind.name == "while" for op in program.walk()):
        assert (verdict := ircli.verify_program(program)).exit_code != 1, verdict.findings[0]


def judge(seed, folder, rng):
    try:
        programs = seed.read(folder)
    except ircli.InputError as error:
        assert error.location, "the error has no location"
        assert max(map(len, str(error).split("\n"))) < LONGEST_LINE, "the message is too long"
        return "refused"
    for program in programs:
        check_sound(program)
    try:
        if programs and rng.random() < 0.5:
            use(programs)
    except (ircli.InputError, ircli.CheckFailed):
        pass
    return "accepted"


def try_case(groups, number, folder, seconds=CPU_SECONDS):
    """Says whether the case was "refused" or "accepted". A fault is raised, and leaves its files in `folder`."""
    rng = random.Random(number)
    seed = rng.choice(rng.choice(groups))
    name = rng.choice(list(seed.files))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for each, content in (seed.files | {name: mutated(seed.files[name], rng)}).items():
        (folder / each).write_bytes(content)
    with warnings.catch_warnings(action="ignore"), alarm(seconds):
        return judge(seed, folder, rng)


def kind_of(fault):
    fault = fault.__context__ if isinstance(fault, AssertionError) and fault.__context__ else fault
    frames = [frame for frame in traceback.extract_tb(fault.__traceback__) if "/ircli/" in frame.filename]
    return type(fault).__name__, " < ".join(f"{Path(f.filename).name}:{f.name}" for f in frames[:-3:-1])


def main(target, seconds, first="0"):
    groups, kept = TARGETS[target](), Path(tempfile.mkdtemp(prefix=f"ircli-fuzz-{target}-"))
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, resource.getrlimit(resource.RLIMIT_AS)[1]))
    outcomes, faults, end = Counter(), Counter(), time.monotonic() + float(seconds)
    for number in count(int(first)):
        if time.monotonic() > end:
            break
        try:
            outcomes[try_case(groups, number, kept / "case")] += 1
        except (Exception, TooSlow) as fault:
            faults[kind := kind_of(fault)] += 1
            if faults[kind] == 1:
                (kept / "case" / "traceback.txt").write_text(traceback.format_exc(), errors="replace")
                print(
                    f"{(kept / 'case').rename(kept / str(number))}: {' '.join(kind)}: {str(fault)[:150]!r}", flush=True
                )
    cases = outcomes.total() + faults.total()
    print(f"{target}: {cases} cases in {seconds} s, {dict(outcomes)}, {faults.total()} faults of {len(faults)} kinds")
    return bool(faults)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTARGET is one of {', '.join(TARGETS)}.")
    sys.exit(main(*sys.argv[1:]))
