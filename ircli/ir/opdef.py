"""How an op is declared, and the registry of declarations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ircli.ir.attrs import REQUIRED, Attr, Attrs
from ircli.ir.boxes import Box, Shape
from ircli.ir.movement import Movement
from ircli.ir.op_names import find_meant_ops
from ircli.support.errors import IllFormed, suggest
from ircli.support.plugin_faults import PluginFault, check_parameters
from ircli.support.plugins import calling_plugin, load_installed

if TYPE_CHECKING:
    from ircli.ir.builder import Builder
    from ircli.ir.sym import Operand, Sym

Hook = Callable[..., Any]
F = TypeVar("F", bound=Hook)

REGISTRY: dict[str, OpDef] = {}
_BOUND: dict[Attrs, Attrs] = {}  # equal attributes are one object, so that caches compare them at a glance
_OWN = "ircli."  # before the name of a built-in op that has given way


class Site(NamedTuple):
    """Where one rank's shard of an op lies in the global operands and results."""

    shapes: tuple[Shape, ...]  # of the global operands
    operands: tuple[Box, ...]
    results: tuple[Box, ...]


class OpDef:
    """The one declaration of an op. Creating it registers it; calling it builds the op.

    `operands` reads like `"x, gain?, bias?"` or `"xs..."`. The rules are attached with the decorators below.
    Each takes the attributes by keyword. The traits let passes ask what an op is like, not what it is called:

    - `variadic_results`: it has any number of results, which may be packed as one vector.
    - `forwards`: result i is operand i, unchanged.
    - `meshless`: it only regroups values, and runs on no mesh.
    - `is_reshard`: it changes a layout and nothing else; on one device it does nothing.
    - `communicates`: it talks to other ranks, so it keeps its place even if nothing reads it.
    - `effects`: it acts outside the program, so it is never dropped or merged. So is one that communicates or writes.
    - `writes`: the index of the operand that it overwrites with its result.
    - `is_pointwise`: each element of its result comes from the same place in its broadcast operands.
    - `commutes`: its two operands may be swapped.
    - `rearranges`: every element of its results is an element of an operand, at a place that the attributes fix.
    - `is_view`: it rearranges, and its results share the memory of its operand.
    - `takes_indices`: its second operand indexes a dimension of `size`, or else the `axis` of its first operand.
    - `looks_up`: it reads only those elements of its first operand that the indices name.
    - `is_random`: it draws a mask by `seed`, by its `step` operand and by each element's place in the global tensor.
    - `is_collective`: it communicates within a `group` of ranks, all of which must post it.
    - `movement`: what a collective moves between the members, if its attributes fix that.
    - `selects`: it picks elements of one operand, and its decomposition does that by index.
    - `accepts_stacks`: it takes stacks as well as tensors.
    - `may_trap`: unless it has an `offset`, some values of its operands stop the run, as an index out of range does.
    - `surrogate`: its gradient rule is on purpose not its derivative, as a straight-through estimator's is.
    - `gives_way`: it is younger than plug-ins that may have its name. They keep that, and it becomes `ircli.NAME`.

    `declared_at` is the line of the plug-in that declared it, and None for a built-in op.
    """

    name: str
    gives_way: bool

    def __init__(
        self,
        name: str,
        operands: str,
        doc: str,
        attrs: Mapping[str, Attr] | None = None,
        *,
        regions: tuple[str, ...] = (),
        variadic_results: bool = False,
        forwards: bool = False,
        meshless: bool = False,
        is_reshard: bool = False,
        communicates: bool = False,
        effects: bool = False,
        writes: int | None = None,
        is_pointwise: bool = False,
        commutes: bool = False,
        rearranges: bool = False,
        is_view: bool = False,
        takes_indices: bool = False,
        looks_up: bool = False,
        is_random: bool = False,
        selects: bool = False,
        accepts_stacks: bool = False,
        may_trap: bool = False,
        surrogate: bool = False,
        gives_way: bool = False,
    ) -> None:
        if name in REGISTRY and REGISTRY[name].gives_way:
            built_in = REGISTRY[_OWN + name] = REGISTRY.pop(name)
            built_in.name, built_in.gives_way = _OWN + name, False
        if name in REGISTRY:
            raise IllFormed(f"op {name!r} is declared twice", hint="give the new op another name")
        for attr, kind in (attrs or {}).items():
            if not isinstance(kind, Attr):
                hint = "take a kind from ircli.ir.attrs, such as INT, or INT(0) for one with a default"
                raise PluginFault(f"the attribute {attr!r} of {name} is declared as {kind!r}", hint=hint)
        self.name, self.doc, self.regions = name, doc, regions
        self.operands = tuple(operands.replace(",", " ").split())
        self.attrs = dict(attrs or {})
        self.variadic = operands.endswith("...")
        self.least_operands = sum(not operand.endswith(("?", "?...")) for operand in self.operands)
        self.variadic_results, self.forwards = variadic_results, forwards
        self.meshless, self.is_reshard = meshless, is_reshard
        self.is_pointwise, self.rearranges, self.is_view = is_pointwise, rearranges or is_view, is_view
        self.takes_indices, self.looks_up, self.is_random = takes_indices or looks_up, looks_up, is_random
        self.is_collective = communicates and "group" in self.attrs
        self.communicates, self.writes, self.accepts_stacks = communicates, writes, accepts_stacks
        self.selects, self.may_trap, self.surrogate = selects, may_trap, surrogate
        self.commutes = commutes
        self.gives_way, self.declared_at = gives_way, calling_plugin()
        self.effects = effects or communicates or writes is not None
        self.type_rule: Hook | None = None
        self.result_check: Hook | None = None
        self.factor_rule: Hook | None = None
        self.expansion: Hook | None = None
        self.block_rule: Hook | None = None
        self.gradient_rule: Hook | None = None
        self.local_rule: Hook | None = None
        self.flop_rule: Hook | None = None
        self.fold_rule: Hook | None = None
        self.received_rule: Hook | None = None
        self.movement: Movement | None = None
        REGISTRY[name] = self

    def types(self, rule: F) -> F:
        """`rule(*operand types)` gives the result type, or a list of them, or raises IllFormed.

        An op that communicates also gets `rank`, and one with regions gets `regions`. A composite needs
        no type rule.
        """
        context = [name for name, given in (("rank", self.communicates), ("regions", self.regions)) if given]
        check_parameters(rule, f"the type rule of {self}", (), self.operands, [*self.attrs, *context])
        self.type_rule = rule
        return rule

    def declared(self, check: F) -> F:
        """For an op whose result types must be written: `check(results, *operand types)` tests them."""
        self.result_check = check
        return check

    def factors(self, rule: F) -> F:
        """`rule(result type, *operand types)` gives the `Factors`. Without it, operands must be replicated."""
        check_parameters(rule, f"the factor rule of {self}", ["result"], self.operands, self.attrs)
        self.factor_rule = rule
        return rule

    def decomposition(self, rule: F) -> F:
        """`rule(*operands)` builds the op from others, which makes it a composite."""
        check_parameters(rule, f"the decomposition of {self}", (), self.operands, self.attrs)
        self.expansion = rule
        return rule

    def in_blocks(self, rule: F) -> F:
        """`rule(along, count, *operands)` builds the op from others that can shard a dimension which it cannot.

        They work on `count` blocks of the first operand's dimension `along`. None says that there is no such form.
        """
        self.block_rule = rule
        return rule

    def gradient(self, rule: F) -> F:
        """`rule(g, result, *operands)` builds a gradient per operand; None stands for zero.

        With several results `g` and `result` are lists. The caller undoes broadcasting and promotion.
        """
        check_parameters(rule, f"the gradient rule of {self}", ["g", "result"], self.operands, self.attrs)
        self.gradient_rule = rule
        return rule

    def local(self, rule: F) -> F:
        """`rule(site)` gives the attributes that differ when a rank computes its shard."""
        self.local_rule = rule
        return rule

    def flops(self, rule: F) -> F:
        """`rule(result type, *operand types)` counts 2mnk for an op that multiplies matrices."""
        self.flop_rule = rule
        return rule

    def fold(self, rule: F) -> F:
        """`rule(result type, *constants)` gives the numbers of the one result, as the kernel would, or None.

        Each constant is an `Elements`. The rule uses no numpy.
        """
        self.fold_rule = rule
        return rule

    def received(self, rule: F) -> F:
        """`rule(result types, *operand types, rank)` counts the bytes that reach a rank, if no `movement` tells."""
        check_parameters(rule, f"the received rule of {self}", ["results"], self.operands, ["rank", *self.attrs])
        self.received_rule = rule
        return rule

    @property
    def signature(self) -> str:
        attrs = (
            name if attr.default is REQUIRED else f"{name}={format_attr(attr.default)}"
            for name, attr in self.attrs.items()
        )
        return f"{self.name}({'; '.join(filter(None, [', '.join(self.operands), ', '.join(attrs)]))})"

    def check_operand_count(self, count: int) -> None:
        least, most = self.least_operands, len(self.operands)
        if count < least or (count > most and not self.variadic):
            wanted = f"{least} to {most}" if least < most else str(least)
            if self.variadic:
                wanted = f"at least {least}"
            raise IllFormed(f"takes {wanted} {'operand' if most == 1 else 'operands'}, not {count}")

    def bind(self, given: Mapping[str, Any], ndim: int) -> Attrs:
        """All attributes in canonical form. `ndim` is that of the first operand, for counting axes."""
        for name in given:
            if name not in self.attrs:
                raise IllFormed(f"has no attribute {name!r}", hint=suggest(name, self.attrs))
        bound = Attrs()
        for name, attr in self.attrs.items():
            value = attr.default if given.get(name) is None else given[name]
            if value is REQUIRED:
                raise IllFormed(f"needs the attribute {name!r}: {attr.what}")
            try:
                bound[name] = None if value is None else attr.convert(value, ndim)
            except OverflowError:
                raise IllFormed(f"{name} is too large", hint="integers are signed, and have 64 bits") from None
            except (TypeError, ValueError):
                raise IllFormed(f"{name} must be {attr.what}, not {format_attr(value)}") from None
        return _BOUND.setdefault(bound, bound)

    def __call__(self, *operands: Operand, **attrs: Any) -> Sym:
        """Builds the op where its operands were built, and returns its one result."""
        (result,) = self._find_builder(operands).call_many(self, *operands, **attrs)
        return result

    def call(self, operands: Sequence[Operand], **attrs: Any) -> list[Sym]:
        return self._find_builder(operands).call_many(self, *operands, **attrs)

    def _find_builder(self, operands: Sequence[Operand]) -> Builder:
        if self.gives_way:  # its name must be settled before a program has it
            load_installed()
        for x in operands:
            if not isinstance(x, (int, float)):
                return x.builder
        raise IllFormed(f"{self} is given only numbers, so nothing says where to build it")

    def __repr__(self) -> str:
        return self.name


def format_attr(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_attr, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def lookup(name: object) -> OpDef:
    if isinstance(name, str):
        if name not in REGISTRY or REGISTRY[name].gives_way:
            load_installed()
        if name in REGISTRY:
            return REGISTRY[name]
        if (unclaimed := REGISTRY.get(name.removeprefix(_OWN))) and unclaimed.gives_way:
            return unclaimed
    hint = "see `ircli list ops`; --load brings in your own"
    if meant := find_meant_ops(str(name), REGISTRY):
        hint = f"did you mean {' or '.join(map(repr, meant))}? ({hint})"
    raise IllFormed(f"unknown op {name!r}", hint=hint)
