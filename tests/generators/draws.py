"""Lets hypothesis make the generators' choices, so that it can shrink a program that fails a test."""

import random

from hypothesis import note
from hypothesis import strategies as st

import ircli

FORMS = st.sampled_from([("text", "yaml"), ("yaml", "text")])


class _SmallDraws(random.Random):
    """Makes every choice by drawing a small integer.

    Hypothesis's own floats are far from uniform, and depend on the constants in whichever of our modules are imported.
    Its own samples and shuffles make it repeat about a quarter of the programs.
    """

    def __init__(self, source):
        super().__init__(0)
        self._source = source

    def _randbelow(self, count):
        return self._source.randrange(count)

    def random(self):
        """Shrinks towards 1, so that `rng.random() < p` shrinks to False."""
        return (19.5 - self._randbelow(20)) / 20


RANDOMS = st.randoms().map(_SmallDraws)


@st.composite
def programs(draw, generate, **chances):
    """What `generate(rng, **flags)` gives, with each flag set by its chance. A failure shows the program's text."""
    rng = draw(RANDOMS)
    program = generate(rng, **{flag: rng.random() < chance for flag, chance in chances.items()})
    note(ircli.write(program, origins=False))
    return program
