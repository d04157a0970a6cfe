"""Stands in for a use that is too large to run: the same op on small shapes, with a factor rule of the same form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from math import gcd
from typing import Any

from ircli.ir import Attrs, TensorType, rule_of
from ircli.verify.rules.uses import Use

_SMALL = 1 << 11  # elements of the largest tensor, at which shrinking stops
_RUNNABLE = 1 << 17
_SHORTEST = 3  # a dimension that can still be sharded unevenly
_ODD = 7  # takes the place of a size that has no small divisor


def stand_ins(use: Use) -> Iterator[Use]:
    """Uses that can be run, the nearest to the real one first: a kernel may rely on sizes that no rule states."""
    if _largest(use) <= _RUNNABLE:
        yield use
    numbers = _numbers(use)

    def suits_attrs(old: int, new: int) -> bool:
        """An attribute may be a size, a bound on one, or a divisor."""
        return all(old < n or (new >= n and old != n and (old % n or not new % n)) for n in numbers if n > 1)

    tried = {use}
    for small in (
        _shrink(use, suits_attrs, keep_whole=True),
        _shrink(use, suits_attrs),
        _shrink(use, with_attrs=True),
    ):
        if small not in tried and _largest(small) <= _RUNNABLE:
            tried.add(small)
            yield small


def _shrink(
    use: Use,
    allows: Callable[[int, int], bool] = lambda old, new: True,
    keep_whole: bool = False,
    with_attrs: bool = False,
) -> Use:
    """Equal sizes change together, and so do those that the op relates."""
    form, rule = _form(use), rule_of(use.build())
    free = [
        [not keep_whole or (len(factors) == 1 and factors[0] not in rule.whole) for factors in dims]
        for dims in rule.operands
    ]

    def resize(sizes: Mapping[int, int]) -> Use:
        operands = (
            x.reshaped(sizes.get(size, size) if may else size for size, may in zip(x.shape, mays))
            if isinstance(x, TensorType)
            else x
            for x, mays in zip(use.operands, free)
        )
        attrs = (
            Attrs({name: _resize_attr(value, sizes) for name, value in use.attrs.items()}) if with_attrs else use.attrs
        )
        return Use(use.kind, tuple(operands), attrs)

    while _largest(use) > _SMALL:
        tensors = [(x, mays) for x, mays in zip(use.operands, free) if isinstance(x, TensorType)]
        sizes = {size for x, mays in tensors for size, may in zip(x.shape, mays) if may}
        if with_attrs:
            sizes |= {number for number in _numbers(use) if number > _ODD}
        steps = (step for step in _steps(sizes, with_attrs) if all(allows(*pair) for pair in step.items()))
        smaller = next((each for each in map(resize, steps) if _form(each) == form), None)
        if smaller is None:
            break
        use = smaller
    return use


def _steps(sizes: set[int], together: bool) -> Iterator[dict[int, int]]:
    """Ways to make some sizes smaller by one ratio: the largest first, and as few as can be unless `together`."""
    ordered = sorted((size for size in sizes if size > _SHORTEST), reverse=True)
    groups = [group for count in (1, 2, 3) for group in combinations(ordered, count)]
    leading = [tuple(ordered[:count]) for count in range(len(ordered), 0, -1)]
    for group in [*leading, *groups] if together else [*sorted(groups, reverse=True, key=max), *leading]:
        common = gcd(*group)
        for less in [common // prime for prime in (2, 3, 5) if common % prime == 0] or [_ODD] * (common > _ODD):
            if min(group) // common * less >= _SHORTEST:
                yield {size: size // common * less for size in group}


def _form(use: Use) -> object:
    """All of the factor rule but its sizes, or None if the op does not take these operands."""
    try:
        op = use.build()
        rule = rule_of(op)
    except Exception:  # a plug-in's rule may refuse them in any way
        return None
    filled = [bool(value.tensor.size) for value in op.results]
    return rule.operands, rule.results, rule.whole, rule.linear, rule.reduction, rule.seam and rule.seam.axis, filled


def _largest(use: Use) -> int:
    op = use.build()
    return max((value.tensor.size for value in op.operands + op.results), default=0)


def _numbers(use: Use) -> set[int]:
    """The whole numbers in the attributes."""

    def inside(value: Any) -> Iterator[int]:
        if isinstance(value, tuple):
            yield from (number for entry in value for number in inside(entry))
        elif isinstance(value, int):
            yield value

    return set(inside(tuple(use.attrs.values())))


def _resize_attr(value: Any, sizes: Mapping[int, int]) -> Any:
    if isinstance(value, tuple):
        return tuple(_resize_attr(entry, sizes) for entry in value)
    return sizes.get(value, value) if isinstance(value, int) else value
