"""Damages the rank programs of random programs, and holds the proof's verdict against the simulation.

Run it for a long campaign: python tests/generators/damage.py FIRST_SEED COUNT
"""

import random
import sys
import warnings
import zlib
from collections import Counter
from itertools import islice
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # when run as a script, for the helpers in tests/

import numpy as np
from distributed_programs import random_program
from draws import programs
from hypothesis import given, settings
from planned_models import random_plan
from seam_programs import random_seams

import ircli
from ircli.ir import REGISTRY, Attrs, IllFormed, Literal, Op, Transfer, check_program
from ircli.ir.attrs import freeze
from ircli.ir.rank_classes import expand_classes
from ircli.runtime import random_inputs, run_program, simulate
from ircli.verify import verify

MUTANTS_PER_PROGRAM = 10
ALIKE = [
    ["add", "subtract", "multiply", "divide", "maximum", "minimum"],
    ["tanh", "sigmoid", "negative", "relu", "gelu", "silu", "identity", "exp", "square", "sin", "cos"],
    ["sum", "mean", "max", "min", "prod"],
    ["softmax", "log_softmax", "cumsum"],
    ["greater", "less", "equal", "not_equal"],
]


def nearby_value(value, rng, program):
    """An attribute value near the given one."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + rng.choice((-1, 1, 2))
    if isinstance(value, float):
        return value * 2 or 0.5
    if isinstance(value, str):
        return rng.choice(("sum", "avg", "max", "min", "prod", "mean", "f32", "f64", "i64"))
    if isinstance(value, Transfer):
        step = rng.choice((-1, 1))
        moved = tuple((a + step, b + step) if rng.random() < 0.5 else (a, b) for a, b in value.box)
        return value._replace(box=moved) if rng.random() < 0.7 else value._replace(peer=rng.randrange(program.world))
    if not value:
        return rng.choice((0, 1, (0,)))
    index = rng.randrange(len(value))
    changed = (*value[:index], nearby_value(value[index], rng, program), *value[index + 1 :])
    return rng.choice((changed, changed, value[::-1]))


def damage_op(op, visible, rng, program):
    choice = rng.choice(("kind", "operand", "operand", "attribute", "attribute", "skip", "swap", "yield"))
    if choice == "kind":
        names = next((names for names in ALIKE if op.kind.name in names), None)
        kind = names and REGISTRY[rng.choice(names)]
        return kind and op.replace(kind=kind)
    if choice == "operand" and op.operands:
        index = rng.randrange(len(op.operands))
        old = op.operands[index]
        if isinstance(old, Literal):
            new = Literal(rng.choice((old.number * 2, old.number + 1, -old.number, 0.0, 1.0)))
        else:
            new = rng.choice([value for value in visible if value.type is old.type])
        return op.replace(operands=(*op.operands[:index], new, *op.operands[index + 1 :]))
    if choice == "attribute" and op.attrs:
        key = rng.choice(list(op.attrs))
        value = nearby_value(op.attrs[key], rng, program)
        if key == "group" and rng.random() < 0.7:
            value = rng.choice([op.attrs[key][::-1], *program.groups.values()])
        ndim = op.operands[0].type.tensors[0].ndim if op.operands else 0
        return op.replace(attrs=op.kind.bind(freeze(op.attrs | {key: value}), ndim))
    if choice == "skip" and op.operands:
        return Op(REGISTRY["identity"], op.operands[:1], op.results, Attrs(), op.origin)
    if choice == "swap":
        return op.replace(operands=op.operands[::-1]) if not op.regions else op.replace(regions=op.regions[::-1])
    if op.regions and (region := op.regions[0]).yields:
        index = rng.randrange(len(region.yields))
        inner = [*visible, *region.args, *(value for each in region.ops for value in each.results)]
        new = rng.choice([value for value in inner if value.type is region.yields[index].type])
        yields = (*region.yields[:index], new, *region.yields[index + 1 :])
        return op.replace(regions=(region._replace(yields=yields), *op.regions[1:]))
    return None


def name_of(op):
    return (op.results or op.operands or [op.kind])[0].name


def damage_rank(program, name, seed):
    """The op that defines `name` is damaged, in the same way on every rank that gets the same seed."""

    def visit(ops, visible):
        visible, result = list(visible), []
        for op in ops:
            if name == name_of(op):
                op = damage_op(op, visible, random.Random(seed), program) or op
            elif op.regions:
                op = op.replace(regions=tuple(r._replace(ops=visit(r.ops, [*visible, *r.args])) for r in op.regions))
            visible += op.results
            result.append(op)
        return tuple(result)

    def moved(port):
        if port.value.name != name or not port.shard.box:
            return port
        (start, stop), *rest = port.shard.box
        step = 1 if start == 0 else -start
        return port._replace(shard=port.shard._replace(box=((start + step, stop + step), *rest)))

    inputs = tuple(map(moved, program.inputs))
    return program.replace(inputs=inputs, ops=visit(program.ops, [entry.value for entry in inputs]))


def with_other_shift(program, rng):
    """Damages how the members of a class differ."""
    axis = rng.choice(program.stands_for)
    shifts = dict(axis.shifts)
    if shifts:
        key = rng.choice(list(shifts))
        shifts[key] = {
            field: rng.choice((0, nearby_value(shift, rng, program))) for field, shift in shifts[key].items()
        }
    axes = tuple(each._replace(shifts=shifts) if each is axis else each for each in program.stands_for)
    return program.replace(stands_for=axes)


def mutants(ranks, rng):
    """Well-formed rank programs that differ from `ranks`."""
    texts = {rank.rank: ircli.write(rank) for rank in ranks}
    for _ in range(40 * MUTANTS_PER_PROGRAM):
        victim = rng.choice(ranks)
        ops = list(victim.walk())
        talking = [op for op in ops if op.kind.communicates or op.regions or op.kind.name in ("call", "slice")]
        pool = talking if talking and rng.random() < 0.3 else ops
        names = [*map(name_of, pool), *(entry.value.name for entry in victim.inputs[:1])]
        name, seed, everywhere = rng.choice(names or [""]), rng.random(), rng.random() < 0.6
        try:
            damaged = [damage_rank(rank, name, seed) if everywhere or rank is victim else rank for rank in ranks]
            if victim.stands_for and rng.random() < 0.3:
                damaged = [with_other_shift(rank, rng) if rank is victim else rank for rank in ranks]
            for rank in damaged:
                check_program(rank)
        except IllFormed:
            continue
        if ircli.write(damaged[ranks.index(victim)]) != texts[victim.rank]:
            yield damaged


def agrees(meaning, ranks, seed, trials=3):
    for each in range(seed, seed + trials):
        inputs = random_inputs(meaning, each)
        expected = run_program(meaning, inputs, widen=True)
        try:
            got = simulate(expand_classes(ranks), inputs, widen=True).outputs
        except ircli.IrcliError:
            return False
        if not all(np.allclose(got[name], value, rtol=1e-7, atol=1e-9) for name, value in expected.items()):
            return False
    return True


def judge_mutants(program, by_class=False):
    """Counts the verdicts on one program's mutants. A proved mutant that computes something else is a failure."""
    meaning, counts = ircli.meaning(program), Counter()
    ranks = ircli.partition(program, distinct=by_class)
    assert verify(meaning, ranks, ["proof"], by_class=by_class).checks["proof"] == "passed"
    seed = zlib.crc32(ircli.write(program, origins=False).encode())  # the program alone decides its mutants
    for damaged in islice(mutants(ranks, random.Random(seed)), MUTANTS_PER_PROGRAM):
        status = verify(meaning, damaged, ["proof"], by_class=by_class).checks["proof"]
        if status == "passed":
            assert agrees(meaning, damaged, seed), "a wrong program was proved:\n" + "".join(map(ircli.write, damaged))
        elif status == "failed" and agrees(meaning, damaged, seed):
            status = "failed, though three simulations agree"
        counts["refused before the proof" if status == "skipped" else status] += 1
    return counts


def campaign(count, generate, by_class=False, **chances):
    """Counts the verdicts on the mutants of `count` programs that hypothesis draws."""
    counts = Counter()

    @settings(max_examples=count)
    @given(programs(generate, **chances))
    def judge(program):
        counts.update(judge_mutants(program, by_class))

    judge()
    return counts


def numbered_program(seed, by_class):
    rng = random.Random(seed)
    if seed % 25 == 0:
        return random_plan(rng, even=True)
    if seed % 7 == 0:
        return random_seams(rng)
    return random_program(rng, control=seed % 3 == 0, train=seed % 4 == 0, even=by_class)


def main(seed, wanted):
    warnings.simplefilter("ignore")
    total = Counter()
    while total.total() < wanted:
        by_class = seed % 5 == 0
        program = numbered_program(seed, by_class)
        try:
            total += judge_mutants(program, by_class)
        except Exception as error:
            error.add_note(f"seed {seed}, by_class={by_class}:\n{ircli.write(program, origins=False)}")
            raise
        seed += 1
    print(f"{total.total()} cases, up to seed {seed - 1}: {dict(total)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
