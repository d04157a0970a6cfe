"""Every pass turns the example in its description into exactly the program that stands after it."""

import re
import textwrap

import pytest

import ircli
from ircli.pipeline import all_passes

BUILT_IN = {name: step for name, step in all_passes().items() if step.__module__.startswith("ircli.passes")}


@pytest.mark.parametrize("name", BUILT_IN)
def test_example(name):
    before, after = re.fullmatch(r".*\nBefore:\n(.*)\nAfter:\n(.*)", BUILT_IN[name].describe(), re.DOTALL).groups()
    program = ircli.parse("ircli 1\n" + before)
    given = ircli.write(program, origins=False)
    rank = 0 if issubclass(BUILT_IN[name], ircli.RankPass) else None
    result = ircli.write(ircli.optimize(program, [name], rank=rank, verify_each=True), origins=False)
    assert result == f"ircli 1\n{textwrap.dedent(after).strip()}\n"
    assert result != given
    assert ircli.write(program, origins=False) == given
