"""What a factor rule claims: shards computed apart make up the result, sums stay partial, strips make the results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from math import prod

import numpy as np

from ircli.ir import Box, IllFormed, Rule, Shape, Site, TensorType, dtypes, rule_of
from ircli.ir.boxes import Span, extent, format_box, shard_span, volume
from ircli.ir.factors import Dims
from ircli.runtime.arrays import Array, box_slices
from ircli.runtime.inputs.partials import COMBINERS
from ircli.verify.rules.trials import Contradiction, Operand, Trial

_MOST_SHARDS = 32

Sharding = Mapping[int, Sequence[Span]]  # the shards of each factor that is sharded


def check_shards(trial: Trial) -> bool:
    """Tests the shardings of each factor, and of each pair. False if the op took no shards of some factor."""
    rule = rule_of(trial.op)
    each = {factor: _shardings_of(rule, factor) for factor in range(len(rule.sizes)) if factor not in rule.whole}
    each = {factor: shardings for factor, shardings in each.items() if shardings}
    tested = [sum(_check_sharding(trial, rule, shards) for shards in shardings) for shardings in each.values()]
    for first, second in combinations(each.values(), 2):
        if _is_contiguous(rule, both := {**second[0], **first[0]}):
            _check_sharding(trial, rule, both)
    return all(done or rule.sizes[factor] < 2 for factor, done in zip(each, tested))


def _split_evenly(size: int, count: int) -> list[Span]:
    return [shard_span((0, size), count, at) for at in range(count)]


def _shardings_of(rule: Rule, factor: int) -> list[Sharding]:
    size = rule.sizes[factor]
    if not any(factor in dim for dim in rule.compound):
        first = min(size, 1)
        ways = [_split_evenly(size, 2), _split_evenly(size, 3), [(0, first), (first, size)], [(0, size), (size, size)]]
        return [{factor: spans} for spans in dict.fromkeys(map(tuple, ways))]
    # Within a compound dimension the shards must be equal, and all more major factors split down to single indices.
    major, unseen = set[int](), [factor]
    while unseen:
        minor = unseen.pop()
        unseen += [other for dim in rule.compound if minor in dim for other in dim[: dim.index(minor)]]
        major.update(unseen)
    if major & rule.whole:
        return []
    singles = {other: _split_evenly(rule.sizes[other], rule.sizes[other]) for other in major}
    counts = [count for count in range(2, size + 1) if size % count == 0]
    return [{**singles, factor: _split_evenly(size, count)} for count in counts[:3]]


def _is_contiguous(rule: Rule, shards: Sharding) -> bool:
    majors = (major for dim in rule.compound for at, minor in enumerate(dim) if minor in shards for major in dim[:at])
    return all(len(shards.get(major, [()])) == rule.sizes[major] for major in majors)


def _box_of(rule: Rule, dims: Dims, shape: Shape, spans: Mapping[int, Span]) -> Box:
    box = []
    for factors, size in zip(dims, shape, strict=True):
        if factors and prod(sizes := [rule.sizes[factor] for factor in factors]) != size:
            raise Contradiction(f"a dimension of {size} is said to be made of factors of {sizes}")
        start, length = 0, 1 if factors else size
        for factor in factors:
            low, high = spans.get(factor, (0, rule.sizes[factor]))
            start, length = start * rule.sizes[factor] + low, length * (high - low)
        box.append((start, start + length))
    return tuple(box)


def _terms_of_shards(over: frozenset[int], shards: Sharding) -> Iterator[list[dict[int, Span]]]:
    """For some shards of the results, the spans of the factors in each of their terms."""
    kept, reduced = ([f for f in shards if (f in over) == is_reduced] for is_reduced in (False, True))
    outer = list(product(*(shards[factor] for factor in kept)))
    for spans in outer[:: len(outer) // _MOST_SHARDS + 1]:
        inner = product(*(shards[factor] for factor in reduced))
        yield [dict(zip(kept + reduced, spans + more)) for more in inner]


def _check_sharding(trial: Trial, rule: Rule, shards: Sharding) -> bool:
    """False if the op does not take these shards. No rank program can then have them."""
    return all(_check_terms(trial, rule, shards, over) for over in dict.fromkeys(rule.reduced_in))


def _check_terms(trial: Trial, rule: Rule, shards: Sharding, over: frozenset[int]) -> bool:
    """Tests the results that are reduced `over` those factors."""
    for term_spans in _terms_of_shards(over, shards):
        sites = [_site(trial, rule, spans) for spans in term_spans]
        terms = [_compute_shard(trial, site) for site in sites]
        if None in terms:
            return False
        given = " and ".join(", ".join(map(format_box, site.operands)) for site in sites[:3])
        unsharded = "the unsharded op gives {expected}"
        if len(terms) == 1:
            message = f"the shard {given} gives {{got}}, but {unsharded}"
        else:
            message = f"the {rule.reduction} over the shards {given} is {{got}}, but {unsharded}"
        for own, expected, box, *parts in zip(rule.reduced_in, trial.results, sites[0].results, *filter(None, terms)):
            if own != over:
                continue
            got = COMBINERS[rule.reduction].reduce(parts, dtype=expected.dtype)
            got = got / len(parts) if rule.reduction == "avg" else got
            trial.compare(expected[box_slices(box)], np.asarray(got), message, [expected, *parts])
    return True


def _site(trial: Trial, rule: Rule, spans: Mapping[int, Span]) -> Site:
    shapes = tuple(value.shape for value in trial.op.operands)
    operands = tuple(_box_of(rule, dims, shape, spans) for dims, shape in zip(rule.operands, shapes))
    results = tuple(_box_of(rule, dims, value.shape, spans) for dims, value in zip(rule.results, trial.op.results))
    return Site(shapes, operands, results)


def _compute_shard(trial: Trial, site: Site) -> list[Array] | None:
    """One rank's shard of the results, or None if it cannot be had."""
    kind, attrs = trial.use.kind, trial.use.attrs
    operands = [x[box_slices(box)] if isinstance(x, np.ndarray) else x for x, box in zip(trial.operands, site.operands)]
    given = ", ".join(map(format_box, site.operands))
    try:
        op = trial.apply(operands, kind.local_rule(site, **attrs) if kind.local_rule else None)
        for value, box in zip(op.results, site.results):
            if value.shape != extent(box):
                message = f"the shard {given} should give {format_box(box)} of the result, but gives a {value.type}"
                raise Contradiction(f"on {trial.use}, {message}")
        return trial.evaluate(operands, op)
    except IllFormed:
        return None
    except Exception as error:
        if not all(map(volume, site.operands)):  # few kernels are written for an empty shard, and few ranks get one
            return None
        if isinstance(error, Contradiction):
            raise
        raise Contradiction(f"on {trial.use}, the shard {given} raises {type(error).__name__}: {error}") from None


def check_linearity(trial: Trial, others: Sequence[Operand]) -> None:
    """Only tensors of numbers can be partial sums. A literal takes part only if it is zero."""
    types, others = trial.use.operands, trial.convert(others)
    for group in rule_of(trial.op).linear:
        tensors = {at: type_.dtype for at in group if isinstance(type_ := types[at], TensorType)}
        if not tensors or "bool" in tensors.values() or any(types[at] for at in group if at not in tensors):
            continue
        a, b = (1.5, -0.25) if all(map(dtypes.is_float, tensors.values())) else (2, 1)
        second = [others[at] if at in tensors else x for at, x in enumerate(trial.operands)]
        mixed = trial.convert([a * x + b * second[at] if at in tensors else x for at, x in enumerate(trial.operands)])
        message = (
            f"it is not linear in operands {list(group)}: "
            f"f({a} u + {b} v) is {{expected}}, but {a} f(u) + {b} f(v) is {{got}}"
        )
        for expected, u, v in zip(trial.evaluate(mixed), trial.results, trial.evaluate(second)):
            got = np.asarray(a * u + b * v)
            trial.compare(expected, np.where(np.isfinite(got), got, expected), message, [u, v])


def check_seam(trial: Trial) -> None:
    seam = rule_of(trial.op).seam
    if seam is None:
        return
    for strips, expected in zip(seam.strips, trial.results):
        filled = list(expected.shape)
        parts = []
        for strip in strips:
            filled[seam.axis] = strip.length
            if strip.operand is None:
                parts.append(np.full(filled, seam.fill).astype(expected.dtype))
            else:
                within = (*[slice(None)] * seam.axis, slice(strip.start, strip.stop))
                parts.append(np.asarray(trial.operands[strip.operand])[within])
        shapes = {part.shape[: seam.axis] + part.shape[seam.axis + 1 :] for part in (*parts, expected)}
        if len(shapes) > 1 or sum(part.shape[seam.axis] for part in parts) != expected.shape[seam.axis]:
            sizes = [list(part.shape) for part in parts]
            raise Contradiction(f"on {trial.use}, strips of {sizes} do not make a result of {list(expected.shape)}")
        if parts:
            message = "the seam's strips give {got}, but the op gives {expected}"
            trial.compare(expected, np.concatenate(parts, seam.axis), message)
