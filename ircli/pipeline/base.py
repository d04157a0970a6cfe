"""What a pass is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from inspect import get_annotations
from typing import Any, ClassVar

from ircli.ir import Program
from ircli.support.errors import InputError, suggest
from ircli.support.plugins import is_built_in

PASSES: dict[str, type[Pass]] = {}
BUILT_IN_PASSES: dict[str, type[Pass]] = {}


def _parse_bool(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


_PARSERS: dict[str, Callable[[str], Any]] = {"str": str, "int": int, "float": float, "bool": _parse_bool}
# Annotations are looked up, not evaluated: a pass may annotate its own state with names that only a type checker has.
_OPTION_TYPES = {
    annotation: kind.__name__
    for kind in (str, int, float, bool)
    for annotation in (kind, kind | None, kind.__name__, str(kind | None))
}


class Pass:
    """A named function from a valid program to a valid program. It never changes the program that it is given.

    Defining a subclass with a `name` registers it. Its annotated class attributes (str, int, float or bool,
    perhaps `| None`) are its options, and their values the defaults.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and is_built_in(cls):
            BUILT_IN_PASSES[cls.name] = cls
            PASSES.setdefault(cls.name, cls)  # a plug-in's wins, whichever is imported first
        elif "name" in vars(cls):
            PASSES[cls.name] = cls

    def __init__(self, **options: object) -> None:
        known = self.options()
        for option, value in options.items():
            field = self.find_option(option)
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
        kinds = {name: kind for base in reversed(cls.__mro__) for name, kind in get_annotations(base).items()}
        return {name: _OPTION_TYPES[kind] for name, kind in kinds.items() if kind in _OPTION_TYPES and name != "name"}

    @classmethod
    def find_option(cls, option: object) -> str:
        """The attribute that holds an option."""
        field, known = str(option).replace("-", "_"), cls.options()
        if field not in known:
            hint = "annotate it as str, int, float or bool" if hasattr(cls, field) else suggest(option, known)
            raise InputError(f"pass {cls.name} has no option {option!r}", hint=hint)
        return field

    @classmethod
    def describe(cls) -> str:
        """The class's docstring or, as for a pass that has a file to itself, the module's."""
        return (cls.__doc__ or getattr(sys.modules.get(cls.__module__), "__doc__", None) or "").strip()

    def run(self, program: Program) -> Program:
        raise NotImplementedError


class LayerwisePass(Pass):
    """A built-in pass that makes the same of like layers, however many there are. It may be given a short model."""

    def treats_layers_alike(self, program: Program) -> bool:
        return True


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
