"""What must hold of a program's modules before they are expanded, so that the expansion ends, and soon."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from ircli.formats.native.draft import ModuleDraft, OpDraft, ProgramDraft, Statement, UseDraft
from ircli.formats.native.sizes import Sizes
from ircli.support.errors import IllFormed, InputError, suggest
from ircli.support.limits import MAX_INLINED_OPS, MAX_NESTING
from ircli.support.text import format_count


def check_modules(draft: ProgramDraft, sizes: Sizes) -> None:
    modules = draft.modules
    uses = {name: list(find_uses(module.ops)) for name, module in modules.items()}
    outermost = list(find_uses(draft.ops))
    for found in (*uses.values(), outermost):
        for use, _ in found:
            _check_use(use, modules)
    depths: dict[str, int] = {}
    for name in _used_first(uses):
        depths[name] = _nesting(uses[name], depths)
    _nesting(outermost, depths)
    if outermost:
        _Counter(modules, sizes).count(draft.ops)


def find_uses(ops: Sequence[Statement], depth: int = 1) -> Iterator[tuple[UseDraft, int]]:
    """Each use, with how deep it puts its module's ops: one more than the regions around it."""
    for op in ops:
        if isinstance(op, UseDraft):
            yield op, depth
        else:
            for region in op.regions:
                yield from find_uses(region.ops, depth + 1)


def _check_use(use: UseDraft, modules: Mapping[str, ModuleDraft]) -> None:
    if use.module not in modules:
        hint = suggest(use.module, modules) if modules else "declare it under `modules`"
        raise InputError(f"unknown module {use.module!r}", use.location, hint)
    takes, yields = len(modules[use.module].args), len(modules[use.module].yields)
    if len(use.operands) != takes:
        message = f"{use.module} takes {format_count(takes, 'operand')}, not {len(use.operands)}"
        raise IllFormed(message, use.location, f"it takes ({', '.join(modules[use.module].args)})")
    if use.names and len(use.names) != yields:
        message = f"{use.module} yields {format_count(yields, 'result')}, not {len(use.names)}"
        raise IllFormed(message, use.location, "give one name per entry of its `yield`")
    if use.repeat is not None and yields > takes:
        message = f"{use.module} cannot be repeated: it yields more than it takes"
        raise IllFormed(message, use.location, "the results of one instance are the first operands of the next")


def _used_first(uses: Mapping[str, Sequence[tuple[UseDraft, int]]]) -> list[str]:
    try:
        return [*TopologicalSorter({name: [use.module for use, _ in uses[name]] for name in uses}).static_order()]
    except CycleError as error:
        first, second, *_ = cycle = error.args[1][::-1]
        location = next(use.location for use, _ in uses[first] if use.module == second)
        hint = "to stack a module, give its use a `repeat`"
        raise InputError(f"the module {first} uses itself: {' -> '.join(cycle)}", location, hint) from None


def _nesting(uses: Sequence[tuple[UseDraft, int]], depths: Mapping[str, int]) -> int:
    for use, depth in uses:
        if depth + depths[use.module] > MAX_NESTING:
            raise InputError(f"modules and regions are nested more than {MAX_NESTING} deep", use.location)
    return max((depth + depths[use.module] for use, depth in uses), default=0)


class _Counter:
    """Counts what an expansion would make. An instance counts as an op, since even an empty one takes time."""

    def __init__(self, modules: Mapping[str, ModuleDraft], sizes: Sizes) -> None:
        self.modules, self.sizes = modules, sizes
        self.constant: dict[str, int] = {}  # the modules whose count does not depend on `index`
        self.by_index: dict[tuple[str, int | None], int] = {}

    def count(self, ops: Sequence[Statement]) -> int:
        total = 0
        for op in ops:
            total += self.count([operand for operand in op.operands if isinstance(operand, OpDraft)])
            if isinstance(op, OpDraft):
                total += 1 + sum(self.count(region.ops) for region in op.regions)
            else:
                total = self.add_use(total, op)
        return total

    def add_use(self, total: int, use: UseDraft) -> int:
        if use.repeat is None:
            return _check_limit(total + self.count_instance(use.module), use)
        left = self.sizes.repeats(use)
        _check_limit(total + left, use)
        for index in range(left):
            if use.module in self.constant:
                return _check_limit(total + (left - index) * self.constant[use.module], use)
            with self.sizes.at_index(index):
                total = _check_limit(total + self.count_instance(use.module), use)
        return total

    def count_instance(self, name: str) -> int:
        if name in self.constant:
            return self.constant[name]
        sizes, module = self.sizes, self.modules[name]
        if (name, sizes.index) in self.by_index:
            sizes.index_reads += 1
            return self.by_index[name, sizes.index]
        reads = sizes.index_reads
        count = 1 + len(module.params) + self.count(module.ops)
        if reads == sizes.index_reads:
            self.constant[name] = count
        else:
            self.by_index[name, sizes.index] = count
        return count


def _check_limit(count: int, use: UseDraft) -> int:
    if count > MAX_INLINED_OPS:
        message = f"with its modules expanded, this program is beyond the limit of {MAX_INLINED_OPS} ops"
        raise InputError(message, use.location, "check the sizes that `repeat` is given")
    return count
