"""Holds the proof against the simulation, on programs that ircli's passes did not make.

Rewrites that keep the meaning must stay proved, and one slip in such a rewrite must not be.
Run it for a long campaign: python tests/generators/rewrites.py FIRST COUNT [--slips]
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from random import Random
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # when run as a script, for the helpers in tests/

from damage import agrees
from rewriting_writer import Writer
from rewritten_models import Model

import ircli
from ircli.verify import verify
from ircli.verify.proof import check_proof

PROVED_AT_LEAST = 0.95
# Some slips are possible in almost every case, and one in few.
SLIP_WEIGHTS = {"wrong scale": 0.2, "wrong collective reduction": 0.1, "bias on two ranks": 5}


class Case(NamedTuple):
    """The texts of the programs, with the kinds of rewrite in them, or else the kind of their slip."""

    seed: int
    whole: str
    ranks: list
    kinds: list

    def __str__(self):
        return f"seed {self.seed} ({', '.join(self.kinds)}):\n{self.whole}\n{''.join(self.ranks)}"


def make_case(seed, slipped=False):
    rng = Random(seed)
    world, chance = rng.randint(2, 4), rng.choice((0.05, 0.15, 0.3))

    def write(rank, slipping=None):
        side, count = ("whole", 1) if rank is None else ("ranks", world)
        writer = Writer(Random(f"{seed} {side}"), chance, rank, count, slipping)
        return Model(Random(f"{seed} model"), world, writer).write()

    writers = {rank: write(rank) for rank in (None, *range(world))}
    kinds = sorted(writers[None].rewrites | writers[0].rewrites)
    if slipped:
        places = [(side, index, kind) for side in (None, 0) for index, kind in enumerate(writers[side].slips)]
        possible = sorted({kind for _, _, kind in places})
        kinds = rng.choices(possible, [SLIP_WEIGHTS.get(kind, 1) for kind in possible])
        side, index, _ = rng.choice([place for place in places if place[2] in kinds])
        victims = [None] if side is None else [rng.randrange(world)] if rng.random() < 0.2 else range(world)
        writers |= {rank: write(rank, index) for rank in victims}
    whole, *ranks = (writer.text() for writer in writers.values())
    return Case(seed, whole, ranks, kinds)


def judge(case, slipped):
    """The proof's verdict, before any trial could soften it. Raises AssertionError if it cannot be right."""
    whole, ranks = ircli.meaning(ircli.parse(case.whole)), list(map(ircli.parse, case.ranks))
    matched = verify(whole, ranks, ["comm"])
    outcome = check_proof(whole, ranks) if matched.ok else matched
    status = outcome.status if matched.ok else "refused before the proof"
    if slipped:
        assert status != "passed" or agrees(whole, ranks, case.seed), "a wrong program was proved"
    else:
        assert agrees(whole, ranks, case.seed, trials=1), "the generator made a wrong program"
        assert status in ("passed", "undecided"), f"a right program was called wrong: {outcome.findings[0]}"
    return status


def campaign(first, count, slipped=False):
    """Each case with its verdict."""
    for seed in range(first, first + count):
        case = make_case(seed, slipped)
        try:
            yield case, judge(case, slipped)
        except Exception as error:
            error.add_note(str(case))
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--slips", action="store_true", help="put one slip into each case")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print the N shortest unproved cases")
    args = parser.parse_args()
    judged = list(campaign(args.first, args.count, args.slips))
    unproved = [case for case, status in judged if status != "passed"]
    for case in sorted(unproved, key=lambda case: len(case.whole + case.ranks[0]))[: args.show]:
        print(case)
    print(f"{len(judged)} cases: {dict(Counter(status for _, status in judged))}")
    missed = Counter(kind for case in unproved for kind in case.kinds or ["no rewrite"])
    for kind, total in sorted(Counter(kind for case, _ in judged for kind in case.kinds or ["no rewrite"]).items()):
        print(f"{missed[kind]:6} of {total:6} unproved: {kind}")
    return int(not args.slips and len(judged) - len(unproved) < PROVED_AT_LEAST * len(judged))


if __name__ == "__main__":
    sys.exit(main())
