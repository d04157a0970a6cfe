"""What tests of several rooms share."""

import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import ircli
from ircli.runtime import random_inputs, run_program, simulate

SAMPLES = Path(__file__).parent.parent / "samples"
REGRESSIONS = Path(__file__).parent / "regressions"  # random programs that once showed a fault
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # finds `ircli`


def program(body, mesh=""):
    return ircli.parse(f"ircli 1\nprogram p {f'mesh({mesh})' if mesh else ''} {{\n{body}\n}}\n", "p.ir")


def checked_ranks(whole, **options):
    """The rank programs, once their simulation has agreed with one device."""
    ranks, meaning = ircli.partition(whole, verify_each=True, **options), ircli.meaning(whole)
    inputs = random_inputs(meaning)
    expected, got = run_program(meaning, inputs, widen=True), simulate(ranks, inputs, widen=True).outputs
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-8, atol=1e-10, err_msg=name)
    return ranks


def collectives(rank, phase=None):
    """How often each communication op occurs, by kind and the name of its group."""
    names = {members: name for name, members in rank.groups.items()}
    return Counter(
        " ".join(filter(None, [op.kind.name, names.get(op.attrs.get("group"))]))
        for op in rank.walk()
        if op.kind.communicates and phase in (None, op.origin.phase)
    )
