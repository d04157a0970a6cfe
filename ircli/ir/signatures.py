"""Ops that do the same to values of the same types have one signature, as those of repeated layers do.

What follows from the signature is worked out for the first such op, and looked up for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from itertools import count
from typing import TypeVar

from ircli.ir.graph import Literal, Op

T = TypeVar("T")

_SIGNATURES: dict[Hashable, int] = {}
_numbers = count(1)


def signature_of(op: Op) -> int:
    """A number for the op's kind, attributes, literals, and the types and layouts of its operands and results."""
    if not op.signature:
        key: list[Hashable] = [op.kind, op.attrs, len(op.operands)]
        for value in op.operands + op.results:
            key.append(value.name if type(value) is Literal else value.type)
        op.signature = _SIGNATURES.setdefault(tuple(key), next(_numbers))
    return op.signature


def once_per_signature(function: Callable[[Op], T]) -> Callable[[Op], T]:
    """For a function that reads no more of an op than its signature: no names, origin, regions or `needs`."""
    found: dict[int, T] = {}

    @wraps(function)
    def look_up(op: Op) -> T:
        signature = op.signature or signature_of(op)
        if signature not in found:
            found[signature] = function(op)
        return found[signature]

    return look_up
