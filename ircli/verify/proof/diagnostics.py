"""Says, in a user's words, where a rank program and the whole program part ways."""

from __future__ import annotations

from fractions import Fraction

from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Op, Program
from ircli.ir.opdef import format_attr
from ircli.ops.elementwise import divide, subtract
from ircli.support.errors import Location
from ircli.verify.proof.canonical.index_functions import BY_IDS
from ircli.verify.proof.deriving import Coverage
from ircli.verify.proof.facts import AbstractValue, Flaw, Place, Step
from ircli.verify.proof.lemmas.algebra import is_count
from ircli.verify.proof.partial_sums import Partial, Share
from ircli.verify.proof.reference import CONSTANTS, Node, Reference, ReferenceOp
from ircli.verify.symmetry.affine import names_in
from ircli.verify.verdict import CONDITIONS, EQUAL_COUNTS, Finding


def _format_place(place: Place) -> str:
    return f"[{', '.join(f'{span[0]}:{span[1]}' if span else ':' for span in place)}]"


def _format_share(share: Share) -> str:
    if isinstance(share, Partial):
        return "in part"
    if share == 1:
        return "once"
    fraction = Fraction(share)
    return f"{fraction if fraction.denominator < 1000 else f'{float(fraction):.6g}'} times"


def _format_line(op: Op | None) -> str:
    return f" ({op.origin.location.with_instance})" if op and op.origin.location else ""


def missing_terms(share: Share | None) -> Partial | None:
    """The reduction of which a share lacks terms, if it does."""
    while isinstance(share, Partial) and share.reduction.is_covered_by(share.cells):
        share = next((part for _, parts in share.cells for part in parts if isinstance(part, Partial)), None)
    return share if isinstance(share, Partial) else None


def explain_share(
    subject: str, use: str, share: Share, program: Program, at: Location | None, coverage: Coverage
) -> Finding:
    """On the rank of `program`, `subject` is at `share` of what `use` takes it for."""
    rank = rank_of(program)
    if not isinstance(share, Partial):
        message = f"on rank {rank}, {subject} is {_format_share(share)} the whole program's value when {use}"
        hint = "look for a missing or extra division, or for a sum over ranks that hold the same value"
        return Finding("wrong-scale", message, (rank,), at, hint)
    if lacking := missing_terms(share):
        partial = f"a partial {lacking.reduction.kind}{_name_group(lacking, program, coverage)}"
        message = f"on rank {rank}, {subject} is still {partial} when {use}"
        hint = f"an all-reduce is missing after {_source(lacking)}{_occurrence(lacking, rank, coverage)}"
        if lacking.reduction.variant == BY_IDS:
            hint += ", or some of its ids are outside every rank's mask"
        return Finding("pending-reduction", message, (rank,), at, hint)
    while inner := next((part for _, parts in share.cells for part in parts if isinstance(part, Partial)), None):
        share = inner
    counts = " and ".join(dict.fromkeys(_format_share(part) for _, parts in share.cells for part in parts))
    message = f"on rank {rank}, {subject} counts the terms of {_source(share)} {counts} when {use}"
    hint = "each term must count once: look for a bias added before a reduction, a constant, or a mean of means"
    return Finding("wrong-terms", message, (rank,), at, hint)


def _name_group(share: Partial, program: Program, coverage: Coverage) -> str:
    """The rank's largest group whose members all cover different parts of the reduction."""
    if names := names_in(tuple(box for box, _ in share.cells)):  # a class of ranks: the axes show in the cells
        return f" over {' and '.join(sorted(names))}"
    covered = {rank: box for (source, rank), box in coverage.boxes.items() if source is share.reduction.source}
    groups = {name: group for name, group in program.groups.items() if len(set(map(covered.get, group))) == len(group)}
    return f" over {max(groups, key=lambda name: len(groups[name]))}" if groups else ""


def _source(share: Partial) -> str:
    source = share.reduction.source
    if isinstance(source, ReferenceOp):
        op = source.results[0].node.op or source.op
        return f"{op.kind.name}{_format_line(op)}"
    return f"the input `{source.name}`" if isinstance(source, Node) else "a branch"


def _occurrence(share: Partial, rank: int, coverage: Coverage) -> str:
    """Which of the ops from one source line is meant: layers share their lines, and gradients have them too."""
    source = share.reduction.source
    op = coverage.ops.get((source, rank)) if isinstance(source, ReferenceOp) else None
    if op is None or (not op.origin.module and op.origin.phase == "forward"):
        return ""
    _, module, phase, _, written_at, _ = op.origin
    at, of = f" at {written_at}" if written_at else "", f" of {module}" if module else ""
    return f": `{op.results[0].name}`{at}, in the {phase} phase{of}"


def _subject(step: Step, index: int) -> str:
    """Inside a composite, the user knows only the composite's own operands."""
    if outer := step.within:
        complete = [any(share == 1 for facts in known.facts.values() for _, share in facts) for known in outer.operands]
        if all(complete):
            return f"a step of {outer.op.kind.name}"
        step, index = outer, complete.index(False)
    return f"`{step.op.operands[index].name}`"


def explain_flaw(flaw: Flaw, program: Program, coverage: Coverage) -> Finding:
    step = flaw.step
    if step.op.kind is divide and flaw.operand == 1 and isinstance(flaw.share, Partial) and is_count(flaw.share):
        message = f"rank {step.rank} divides by its own count, so the ranks can only take a mean of means"
        hint = f"all-reduce the count first or, if {CONDITIONS[EQUAL_COUNTS]}, give --assume {EQUAL_COUNTS}"
        return Finding("wrong-terms", message, (step.rank,), step.shown.location, hint)
    use = f"{step.shown.kind.name}{_in_module(step)} reads it"
    return explain_share(_subject(step, flaw.operand), use, flaw.share, program, step.shown.location, coverage)


def _in_module(step: Step) -> str:
    return f" in {step.shown.origin.module}" if step.shown.origin.module else ""


def find_partial_shift(step: Step) -> Flaw | None:
    """Subtracting a partial maximum is no flaw in an online softmax. It is one if the shift is never made up for."""
    for index in (1, 0) if step.op.kind is subtract else ():
        for *_, share in step.operands[index].list_maps():
            if isinstance(share, Partial) and share.reduction.kind == "max":
                source = share.reduction.source
                return Flaw(step, index, share, source.number if isinstance(source, ReferenceOp) else 0)
    return None


def explain_trap(step: Step) -> Finding:
    fate = "never end" if step.op.loops else "stop the rank"
    message = f"on rank {step.rank}, {PostedOp(step.rank, step.shown)} may {fate} where the whole program goes on"
    hint = "the whole program does this only inside a branch or a loop, or not at all"
    return Finding("may-stop", message, (step.rank,), step.shown.location, hint)


def describe(known: AbstractValue) -> str:
    if known.number is not None:
        return f"the constant {float(known.number):g}"
    if known.tiles or known.reshaped:
        return "parts of values, in an order that makes no box of one"
    for node, facts in known.facts.items():
        place, share = facts[0]
        part = "" if share == 1 else f"{_format_share(share)} "
        if isinstance(share, Partial):
            part = "a term of "
        name = node.name if node in CONSTANTS or " " in node.name else f"`{node.name}`"
        return f"{part}{name}{_format_place(place) if place else ''}"
    for node, elements, _ in known.maps:
        return f"the elements {elements} of `{node.name}`"
    return "empty" if known.empty else "unknown"


def explain_lost_facts(step: Step, reference: Reference) -> Finding:
    """The first op that computes nothing which the whole program does."""
    outer = step.within and _nearest(step.within, reference)
    if step.within and outer and outer.op.kind is step.within.op.kind and _differing_attr(step.within.op, outer.op):
        step = step.within  # the user knows the composite's attributes, and not its steps
    op, operands = step.op, step.operands
    read = ", ".join(dict.fromkeys(map(describe, operands[:8]))) or "nothing"
    subject = f"on rank {step.rank}, {PostedOp(step.rank, step.shown)}{_in_module(step)}"
    message = f"{subject} matches nothing in the whole program; it reads {read}"
    code, hint = "no-match", None
    if op.kind.communicates:
        code = "wrong-communication"
        hint = "check the kind of op, its reduction, and the members and order of its group"
    elif op.regions:
        hint = "its condition, or what it yields, is not the whole program's"
    elif near := _nearest(step, reference):
        theirs = near.op
        if theirs.kind is not op.kind:
            code, hint = "other-op", f"the whole program applies {theirs.kind.name}{_format_line(theirs)} to these"
        elif not all(known.of(ref) for known, ref in zip(operands, near.operands)):
            names = ", ".join(ref.node.name for ref in near.operands)
            code, hint = "other-operand", f"the whole program's {theirs.kind.name}{_format_line(theirs)} reads {names}"
        elif key := _differing_attr(op, theirs):
            code, hint = "other-attribute", f"the whole program has {key}={format_attr(theirs.attrs[key])}"
        else:
            code, name = "wrong-piece", theirs.kind.name + _format_line(theirs)
            hint = f"{name} cannot be computed from these shards: check offsets and bounds"
    return Finding(code, message, (step.rank,), step.shown.location, hint)


_LOCAL_ATTRS = ("shape", "size", "offset", "within", "groups")


def _differing_attr(ours: Op, theirs: Op) -> str | None:
    return next((key for key in ours.attrs if ours.attrs[key] != theirs.attrs[key] and key not in _LOCAL_ATTRS), None)


def _nearest(step: Step, reference: Reference) -> ReferenceOp | None:
    """The whole program's op that has the most in common with the step."""
    nodes = [node for known in step.operands for node in known.facts if node not in CONSTANTS]
    near = [theirs for node in nodes for theirs in reference.uses[node] if len(theirs.operands) == len(step.operands)]

    def likeness(theirs: ReferenceOp) -> tuple[int, bool, bool]:
        shared = sum(ref.node in known.facts for known, ref in zip(step.operands, theirs.operands))
        return shared, theirs.op.kind is step.op.kind, theirs.op.attrs == step.op.attrs

    return max(near, key=likeness, default=None)
