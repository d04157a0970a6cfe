"""What a pass is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ircli.ir import Program
from ircli.support.errors import InputError, suggest

PASSES: dict[str, type[Pass]] = {}


def _truth(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


_PARSERS: dict[str, Callable[[str], Any]] = {"str": str, "int": int, "float": float, "bool": _truth}


class Pass:
    """A named function from a valid program to a valid program. It never changes the program that it is given.

    Defining a subclass with a `name` registers it. Its annotated class attributes (str, int, float or bool,
    perhaps `| None`) are its options, and their values the defaults.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PASSES[cls.name] = cls

    def __init__(self, **options: object) -> None:
        known = self.options()
        for option, value in options.items():
            field = option.replace("-", "_")
            if field not in known:
                raise InputError(f"pass {self.name} has no option {option!r}", hint=suggest(option, known))
            try:
                setattr(self, field, _PARSERS[known[field]](str(value)))
            except (KeyError, ValueError):
                raise InputError(f"option {option} of pass {self.name} takes {known[field]}, not {value!r}") from None
        for field in known:
            if not hasattr(self, field):
                raise InputError(f"pass {self.name} needs the option {field}", hint=f"write {self.name}:{field}=...")

    @classmethod
    def options(cls) -> Mapping[str, str]:
        """The name of each option, with that of its type."""
        annotated = (entry for base in reversed(cls.__mro__) for entry in vars(base).get("__annotations__", {}).items())
        types = {name: getattr(type_, "__name__", str(type_)).removesuffix(" | None") for name, type_ in annotated}
        return {name: type_ for name, type_ in types.items() if type_ in _PARSERS and name != "name"}

    @classmethod
    def describe(cls) -> str:
        """The class's docstring or, as for a pass that has a file to itself, the module's."""
        return (cls.__doc__ or getattr(sys.modules.get(cls.__module__), "__doc__", None) or "").strip()

    def run(self, program: Program) -> Program:
        raise NotImplementedError


class RankPass(Pass):
    """A pass that works for one rank. A pipeline runs once up to its first such pass, and per rank from there."""

    rank: int | None = None

    def run(self, program: Program, rank: int | None = None) -> Program:
        given = {choice for choice in (rank, self.rank, program.rank) if choice is not None}
        if len(given) > 1:
            raise InputError(f"pass {self.name} is asked for the ranks {sorted(given)} at once")
        if not given and program.count_ranks() > 1:
            raise InputError(f"pass {self.name} needs a rank", hint=f"give --rank, or write {self.name}:rank=0")
        chosen = given.pop() if given else 0
        if rank is None:
            check_rank(chosen, program.count_ranks())
        return self.run_for(program, chosen)

    def run_for(self, program: Program, rank: int) -> Program:
        raise NotImplementedError


def check_rank(rank: int, world: int) -> None:
    if not 0 <= rank < world:
        hint = f"ranks run from 0 to {world - 1}" if world > 1 else "there is one rank; --mesh dp=2,tp=2 gives more"
        raise InputError(f"rank {rank} is outside the mesh", hint=hint)
