"""Says, in a user's words, where a rank program and the whole program part ways."""

from __future__ import annotations

from fractions import Fraction
from math import prod

from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Op, Program
from ircli.ir.boxes import volume
from ircli.support.errors import Location
from ircli.verify.proof.facts import Flaw, Known, Place, Step
from ircli.verify.proof.partial_sums import Share, Terms
from ircli.verify.proof.reference import CONSTANTS, Meaning, Node, Recipe
from ircli.verify.symmetry.affine import names_in
from ircli.verify.verdict import Finding


def spell_place(place: Place) -> str:
    return f"[{', '.join(f'{span[0]}:{span[1]}' if span else ':' for span in place)}]"


def _number(share: Share) -> str:
    if isinstance(share, Terms):
        return "in part"
    if share == 1:
        return "once"
    fraction = Fraction(share)
    return f"{fraction if fraction.denominator < 1000 else f'{float(fraction):.6g}'} times"


def _line(op: Op | None) -> str:
    return f" ({op.origin.location})" if op and op.origin.location else ""


def gap(share: Share | None) -> Terms | None:
    """The reduction of which a share lacks terms, if it does."""
    while isinstance(share, Terms) and sum(volume(box) for box, _ in share.cells) == prod(share.extents):
        share = next((part for _, parts in share.cells for part in parts if isinstance(part, Terms)), None)
    return share if isinstance(share, Terms) else None


def wrong_share(subject: str, reader: str, share: Share, program: Program, at: Location | None) -> Finding:
    """On the rank of `program`, `subject` is at `share` of what `reader` takes it for."""
    rank = rank_of(program)
    if not isinstance(share, Terms):
        message = f"on rank {rank}, {subject} is {_number(share)} the whole program's value when {reader}"
        hint = "look for a missing or extra division, or for a sum over ranks that hold the same value"
        return Finding("wrong-scale", message, (rank,), at, hint)
    if lacking := gap(share):
        message = f"on rank {rank}, {subject} is still a partial {lacking.kind}{_over(lacking, program)} when {reader}"
        hint = f"an all-reduce is missing after {_source(lacking)}{_occurrence(lacking, rank)}"
        return Finding("pending-reduction", message, (rank,), at, hint)
    while inner := next((part for _, parts in share.cells for part in parts if isinstance(part, Terms)), None):
        share = inner
    counts = " and ".join(dict.fromkeys(_number(part) for _, parts in share.cells for part in parts))
    message = f"on rank {rank}, {subject} counts the terms of {_source(share)} {counts} when {reader}"
    hint = "each term must count once: look for a bias added before a reduction, a constant, or a mean of means"
    return Finding("wrong-terms", message, (rank,), at, hint)


def _over(share: Terms, program: Program) -> str:
    """The rank's largest group whose members all cover different parts of the reduction."""
    if names := names_in(tuple(box for box, _ in share.cells)):  # a class of ranks: the axes show in the cells
        return f" over {' and '.join(sorted(names))}"
    source = share.tag[0] if isinstance(share.tag, tuple) else None
    covered = source.covered if isinstance(source, Recipe) else {}
    groups = {name: group for name, group in program.groups.items() if len(set(map(covered.get, group))) == len(group)}
    return f" over {max(groups, key=lambda name: len(groups[name]))}" if groups else ""


def _source(share: Terms) -> str:
    source = share.tag[0] if isinstance(share.tag, tuple) else None
    if isinstance(source, Recipe):
        op = source.results[0].node.op or source.op
        return f"{op.kind.name}{_line(op)}"
    return f"the input `{source.name}`" if isinstance(source, Node) else "a branch"


def _occurrence(share: Terms, rank: int) -> str:
    """Which of the ops from one source line is meant: layers share their lines, and gradients have them too."""
    source = share.tag[0] if isinstance(share.tag, tuple) else None
    op = source.taken_in.get(rank) if isinstance(source, Recipe) else None
    if op is None or (not op.origin.module and op.origin.phase == "forward"):
        return ""
    _, module, phase, _, written_at = op.origin
    where = f" of {module}" * bool(module)
    return f": `{op.results[0].name}`{f' at {written_at}' * bool(written_at)}, in the {phase} phase{where}"


def _subject(step: Step, index: int) -> str:
    """Inside a composite, the user knows only the composite's own operands."""
    if outer := step.within:
        whole = [any(share == 1 for facts in known.facts.values() for _, share in facts) for known in outer.operands]
        if all(whole):
            return f"a step of {outer.op.kind.name}"
        step, index = outer, whole.index(False)
    return f"`{step.op.operands[index].name}`"


def of_flaw(flaw: Flaw, program: Program) -> Finding:
    step = flaw.step
    reader = f"{step.shown.kind.name} reads it"
    return wrong_share(_subject(step, flaw.operand), reader, flaw.share, program, step.shown.location)


def of_hazard(step: Step) -> Finding:
    fate = "never end" if step.op.loops else "stop the rank"
    message = f"on rank {step.rank}, {PostedOp(step.rank, step.shown)} may {fate} where the whole program goes on"
    hint = "the whole program does this only inside a branch or a loop, or not at all"
    return Finding("may-stop", message, (step.rank,), step.shown.location, hint)


def describe(known: Known) -> str:
    if known.number is not None:
        return f"the constant {float(known.number):g}"
    if known.tiles:
        return "pieces of values, in an order that makes no box of one"
    for node, facts in known.facts.items():
        place, share = facts[0]
        part = "a term of " if isinstance(share, Terms) else "" if share == 1 else f"{_number(share)} "
        name = node.name if node in CONSTANTS or " " in node.name else f"`{node.name}`"
        return f"{part}{name}{spell_place(place) if place else ''}"
    return "empty" if known.empty else "unknown"


def of_loss(step: Step, meaning: Meaning) -> Finding:
    """The first op that computes nothing which the whole program does."""
    op, operands = step.op, step.operands
    read = ", ".join(dict.fromkeys(map(describe, operands[:8]))) or "nothing"
    message = (
        f"on rank {step.rank}, {PostedOp(step.rank, step.shown)} matches nothing in the whole program; it reads {read}"
    )
    code, hint = "no-match", None
    if op.kind.communicates:
        code, hint = (
            "wrong-communication",
            "check the kind of op, its reduction, and the members and order of its group",
        )
    elif op.regions:
        hint = "its condition, or what it yields, is not the whole program's"
    elif near := _nearest(step, meaning):
        theirs = near.op
        if theirs.kind is not op.kind:
            code, hint = "other-op", f"the whole program applies {theirs.kind.name}{_line(theirs)} to these"
        elif not all(known.of(ref) for known, ref in zip(operands, near.operands)):
            names = ", ".join(ref.node.name for ref in near.operands)
            code, hint = "other-operand", f"the whole program's {theirs.kind.name}{_line(theirs)} reads {names}"
        elif differing := [k for k in op.attrs if op.attrs[k] != theirs.attrs[k] and k not in _LOCAL_ATTRS]:
            code, hint = "other-attribute", f"the whole program has {differing[0]}={theirs.attrs[differing[0]]}"
        else:
            code = "wrong-piece"
            hint = f"{theirs.kind.name}{_line(theirs)} cannot be computed from these shards: check offsets and bounds"
    return Finding(code, message, (step.rank,), step.shown.location, hint)


_LOCAL_ATTRS = ("shape", "size", "offset", "within", "groups")


def _nearest(step: Step, meaning: Meaning) -> Recipe | None:
    """The whole program's op that has the most in common with the step."""
    nodes = [node for known in step.operands for node in known.facts if node not in CONSTANTS]
    recipes = [recipe for node in nodes for recipe in meaning.uses[node] if len(recipe.operands) == len(step.operands)]

    def likeness(recipe: Recipe) -> tuple[int, bool, bool]:
        shared = sum(ref.node in known.facts for known, ref in zip(step.operands, recipe.operands))
        return shared, recipe.op.kind is step.op.kind, recipe.op.attrs == step.op.attrs

    return max(recipes, key=likeness, default=None)
