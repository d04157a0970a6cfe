"""Parses a module, with ops in their short printed form or in the generic one.

The short forms are read by one loose grammar, so an op that ircli does not know still parses and can be listed.
A line that differs from an earlier one only in the names of its values is not parsed again.
"""

from __future__ import annotations

import re
from typing import Any

from ircli.formats.stablehlo.printed import generic_attrs, slice_bounds
from ircli.formats.stablehlo.registry import LOWERINGS
from ircli.formats.stablehlo.scanner import STRING, SYMBOL, Scanner, unquote
from ircli.formats.stablehlo.shardings.attributes import find_meshes
from ircli.formats.stablehlo.syntax import Dense, Function, Module, Operation, Port, Region, Written
from ircli.ir import IllFormed
from ircli.support.errors import InputError, Location
from ircli.support.limits import check_part_count

_NAME = r"%[\w.$-]+"
_USE = rf"{_NAME}(?:\s*+#\d+)?"
_USES = re.compile(rf"({_NAME}(?:#[1-9]\d*)?)(?:#0\b)?")
# An op whose line is followed by the start of another, so that nothing there can belong to it.
_ONE_LINE = re.compile(rf"\n *({_NAME}) = (.*+)(?=\n *+(?:%|(?:\w+\.)?return\b))")
_PLAIN_PORT = re.compile(rf" ?(tensor<\w*+> \{{)(?:jax\.result_info = {STRING})?((?:[^{{}}]++|\{{[^{{}}]*+\}})*+\}})")
_LOCATION_USE = re.compile(r"#loc\d*(?=[),\] ])")
_NEXT_OP = rf"{_NAME}\s*+(?::\s*+\d+\s*+)?=(?!\s*+%)|(?:\w+\.)?return\b"
_REGION_START = rf"\{{(?=\s*+(?:[%^]|{_NEXT_OP}|{STRING}\s*+\(|[\w.]++\s*+[%@]))"
_OPERANDS_END = rf":|loc\s*+\(|\}}|\Z|(?:cond|attributes)\s*+\{{|{_NEXT_OP}"
_SLICE = r"\[((?:\s*+-?\d{1,18}(?:\s*+:\s*+-?\d{1,18}){1,2}\s*+(?:,|(?=\])))*+\s*+)\]"
_TERMINATORS = ("func.return", "stablehlo.return", "sdy.return")
_WITHOUT_LOWERING = ("stablehlo.return", "stablehlo.custom_call")


def parse(text: str, file: str) -> Module:
    parser = _Parser(text, file)
    try:
        return parser.module()
    except IllFormed as error:
        raise error.at(parser.behind()) from None
    except RecursionError:
        raise InputError("brackets are nested too deeply", Location(file, parser.line())) from None


def is_whole(text: str) -> bool:
    """Whether the text is MLIR from its start to its end."""
    try:
        parse(text, "")
    except InputError:
        return False
    return True


def _value(use: str) -> str:
    """`%a#0` is `%a`."""
    return "".join(use.split()).removesuffix("#0")


def _rename_mhlo(name: str) -> str:
    """MHLO, from which StableHLO and CHLO came, shares most of its ops with them."""
    if not name.startswith("mhlo.") or name in LOWERINGS:
        return name
    twins = (dialect + name.removeprefix("mhlo") for dialect in ("stablehlo", "chlo"))
    return next((twin for twin in twins if twin in LOWERINGS or twin in _WITHOUT_LOWERING), name)


class _Parser(Scanner):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.name = "main"
        self.attrs: dict[str, Any] = {}
        self.functions: dict[str, Function] = {}
        self.meshes: dict[str, tuple[str, int]] = {}
        self.frontend_meshes: dict[str, tuple[str, int]] = {}  # a module may declare these again
        self.locs: dict[str, str] = {}
        self.seen: dict[str, tuple[Any, ...]] = {}  # by a line without its names: the rest of its `Operation`
        self.ports: dict[tuple[str, ...], Port] = {}  # by their text

    def module(self) -> Module:
        while not self.peek(r"\Z"):
            self.declaration()
        self.check_locations()
        return Module(self.name, self.attrs, self.functions, self.frontend_meshes | self.meshes, self.locs)

    def check_locations(self) -> None:
        """Locations are defined after the module, so a text that is cut off there would lose modules and phases."""
        if self.locs.keys() >= set(_LOCATION_USE.findall(self.text)):
            return
        use = next(use for use in _LOCATION_USE.finditer(self.text) if use[0] not in self.locs)
        location = Location(self.file, self.text.count("\n", 0, use.start()) + 1)
        hint = "is the file cut short? The `#loc` lines after the module belong to it"
        raise InputError(f"the location {use[0]} is not defined", location, hint)

    def declaration(self) -> None:
        line = self.line()
        if alias := self.take(r"([#!]\w+)\s*+="):
            if text := self.loc():
                self.declare(self.locs, alias[1], text, line)
            elif re.fullmatch(r"#loc\d*", alias[1]):
                raise self.error("loc(...)")
            else:
                self.declare(self.aliases, alias[1], self.type() if alias[1][0] == "!" else self.attribute(), line)
            return
        if heading := self.take(rf"module\b\s*+({SYMBOL})?"):
            self.name = unquote(heading[1] or self.name)
            self.module_attributes(self.keyword_attributes(), line)
            self.declarations(r"\{", r"\}")
        elif self.take(r'"builtin\.module"\s*+\(\s*+\)'):
            self.name = str(self.properties().get("sym_name", self.name))
            self.declarations(r"\(\s*+\{", r"\}\s*+\)")
            self.module_attributes(self.generic_ending()[0], line)
        elif heading := self.take(rf"func\.func\s*+(?:public|private|nested)?\s*+({SYMBOL})\s*+\("):
            self.declare(self.functions, unquote(heading[1]), self.function(line), line)
        elif self.peek(r'"func\.func"'):
            self.generic_function(self.operation())
        elif heading := self.take(rf"sdy\.mesh\s*+({SYMBOL})\s*+=(?=\s*+<)"):
            self.declare(self.meshes, unquote(heading[1]), (self.take_brackets(), line), line)
            self.attributes()
        elif self.peek(r'"sdy\.mesh"'):
            attrs = self.operation().attrs
            self.declare(self.meshes, str(attrs.get("sym_name")), (str(attrs.get("mesh")), line), line)
        else:
            raise self.error("a module, a function or a mesh")
        self.loc()

    def module_attributes(self, attrs: dict[str, Any], line: int) -> None:
        self.attrs |= attrs
        for name, text in find_meshes(attrs):
            self.frontend_meshes[name] = text, line

    def declarations(self, opener: str, closer: str) -> None:
        self.expect(opener, "the module's body")
        while not self.take(closer):
            self.declaration()

    def declare(self, known: dict[str, Any], name: str, meaning: Any, line: int) -> None:
        if name in known:
            raise InputError(
                f"{'' if name.startswith(('#', '!')) else '@'}{name} is defined twice", Location(self.file, line)
            )
        known[name] = meaning

    def function(self, line: int) -> Function:
        args = self.take_list(self.argument, ")")
        results: list[Port] = []
        if self.take("->"):
            results = self.take_list(self.port, ")") if self.take(r"\(") else [Port(self.type(), {})]
        self.keyword_attributes()
        body = self.region(tuple(name for name, _ in args))
        return Function(tuple(port for _, port in args), tuple(results), body, line)

    def generic_function(self, op: Operation) -> None:
        def ports(types: tuple[Written, ...], key: str) -> tuple[Port, ...]:
            listed = op.attrs.get(key) or [{}] * len(types)
            return tuple(Port(type_, dict(attrs)) for type_, attrs in zip(types, listed, strict=True))

        try:
            (args, results), (body,) = op.attrs["function_type"], op.regions
            if not all(isinstance(type_, Written) for type_ in (*args, *results)):
                raise TypeError
            function = Function(ports(args, "arg_attrs"), ports(results, "res_attrs"), body, op.line)
            self.declare(self.functions, str(op.attrs["sym_name"]), function, op.line)
        except (KeyError, TypeError, ValueError):
            message = "a function needs a sym_name, a function_type that fits its attributes, and one body"
            raise InputError(message, Location(self.file, op.line)) from None

    def argument(self) -> tuple[str, Port]:
        return self.expect(rf"({_NAME})\s*+:", "an argument")[1], self.port()

    def argument_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.take_list(self.argument, ")"))

    def port(self) -> Port:
        """Most ports read like an earlier one, but for the name that JAX gives a result, which nothing needs."""
        found = _PLAIN_PORT.match(self.text, self.at)
        if found and found.groups() in self.ports:
            port, self.at = self.ports[found.groups()], found.end()
        else:
            port = Port(self.type(), self.attributes())
            if found and self.at == found.end():
                self.ports[found.groups()] = port
        self.loc()
        return port

    def attributes(self) -> dict[str, Any]:
        return self.dictionary() if self.take(r"\{") else {}

    def keyword_attributes(self) -> dict[str, Any]:
        return self.dictionary() if self.take(r"attributes\s*+\{") else {}

    def properties(self) -> dict[str, Any]:
        if not self.take(r"<\s*+\{"):
            return {}
        properties = self.dictionary()
        self.expect(">", "'>'")
        return properties

    def region(self, args: tuple[str, ...] = ()) -> Region:
        self.expect(r"\{", "a region")
        if self.take(r"\^\w+"):
            args = self.argument_names() if self.take(r"\(") else ()
            self.expect(":", "':'")
        ops = [self.next_operation()]
        while ops[-1].name not in _TERMINATORS:
            ops.append(self.next_operation())
        self.expect(r"\}", "'}' after the return")
        return Region(args, tuple(ops))

    def next_operation(self) -> Operation:
        found = _ONE_LINE.match(self.text, self.at)
        if found is None:
            return self.operation()
        text, _, alias = found[2].partition(" loc(#")
        if alias and not alias.removesuffix(")").isalnum():
            return self.operation()
        parts = _USES.split(text)
        key, operands, loc = "%".join(parts[::2]), tuple(parts[1::2]), alias and f"#{alias[:-1]}"
        if known := self.seen.get(key):
            line, self.at = self.line_at(found.start(1)), found.end()
            return Operation((found[1],), operands, line, loc, *known)
        op = self.operation()
        if self.at == found.end() and (op.operands, op.loc) == (operands, loc):
            self.seen[key] = op[4:]
        return op

    def operation(self) -> Operation:
        line, results = self.line(), self.result_names()
        name = self.expect(rf"{STRING}(?=\s*+\()|[a-z_][\w.]*", "an op, or the return")[0]
        if name.startswith('"'):
            op = self.generic_form(_rename_mhlo(unquote(name)), line)
        else:
            op = self.printed_form(_rename_mhlo(name) if "." in name else f"func.{name}", line, len(results))
        if (len(op.operands), len(results)) != (len(op.operand_types), len(op.result_types)):
            message = (
                f"{op.name} has {len(op.operands)} operands and {len(results)} results, "
                f"but types for {len(op.operand_types)} and {len(op.result_types)}"
            )
            raise InputError(message, Location(self.file, line))
        return op._replace(results=results, loc=self.loc())

    def result_names(self) -> tuple[str, ...]:
        names: list[str] = []
        while group := self.take(rf"({_NAME})\s*+(?::\s*+(\d{{1,5}})\s*+)?([,=])"):
            names += [group[1], *(f"{group[1]}#{index}" for index in range(1, int(group[2] or 1)))]
            check_part_count(len(names))
            if group[3] == "=":
                break
        return tuple(names)

    def generic_form(self, name: str, line: int) -> Operation:
        self.expect(r"\(", "'('")
        operands = self.take_list(lambda: _value(self.expect(_USE, "an operand")[0]), ")")
        properties = self.properties()
        regions = self.take_list(self.region, ")") if self.take(r"\(") else []
        attrs, operand_types, result_types = self.generic_ending()
        attrs = self.unique([*attrs.items(), *properties.items()])
        return Operation((), tuple(operands), line, "", name, attrs, operand_types, result_types, tuple(regions))

    def generic_ending(self) -> tuple[dict[str, Any], tuple[Written, ...], tuple[Written, ...]]:
        attrs = self.attributes()
        self.expect(":", "':' and the op's type")
        operand_types = self.types()
        self.expect("->", "'->'")
        return attrs, operand_types, self.types()

    def printed_form(self, name: str, line: int, count: int) -> Operation:
        operands: list[str] = []
        inits: list[str] = []
        args: tuple[str, ...] = ()
        keyed: list[tuple[str, Any]] = []
        bare: list[Any] = []
        regions: list[Region] = []
        while not (bare and isinstance(bare[-1], Dense)) and not self.peek(_OPERANDS_END):
            if self.take(rf"\((?=\s*+{_NAME}\s*+:)"):
                args = self.argument_names()
            elif use := self.take(rf"(?:(init)\s*+:\s*+|({_NAME})\s*+=\s*+)?({_USE})"):
                (inits if use[1] else operands).append(_value(use[3]))
                args += (use[2],) if use[2] else ()
            elif self.take(r"[,()]|across\b"):
                pass
            elif key := self.take(r"(\w++)\s*+=|(applies)\b"):
                keyed.append((key[1] or key[2], self.keyed_value()))
            elif name == "stablehlo.slice" and (bounds := self.take(_SLICE)):
                keyed += slice_bounds(bounds[1]).items()
            elif self.peek(_REGION_START):
                regions.append(self.region(args))
            elif self.take(r"\{"):
                keyed += self.dictionary().items()
            else:
                bare.append(self.attribute())
        operands += inits
        operand_types, result_types = self.printed_types(len(operands), count, bare)
        named = self.unique([*keyed, *self.keyword_attributes().items()])
        if "applies" in named and result_types:
            combiner = _rename_mhlo(str(named.pop("applies")))
            regions.append(_implied_reducer(combiner, Written.of((), result_types[0].element), line))
        regions += self.trailing_regions(args)
        attrs = generic_attrs(name, named, bare)
        return Operation((), tuple(operands), line, "", name, attrs, operand_types, result_types, tuple(regions))

    def keyed_value(self) -> Any:
        value = self.attribute()
        return (value, self.attribute()) if self.take(r"x(?=\s*+\[)") else value

    def printed_types(self, operands: int, results: int, bare: list[Any]) -> tuple[tuple[Written, ...], ...]:
        """Without an arrow, the last type also serves the remaining operands, and the last types the results."""
        if bare and isinstance(bare[-1], Dense):
            return (), (bare[-1].type,)
        if not operands and not results and not self.peek(":"):
            return (), ()
        self.expect(":", "':' and the op's type")
        types = self.types()
        if self.take("->"):
            return types, self.types()
        return (types + types[-1:] * operands)[:operands], types[len(types) - results :]

    def trailing_regions(self, args: tuple[str, ...]) -> list[Region]:
        if self.take(r"cond(?=\s*+\{)"):
            condition = self.region(args)
            self.expect("do", "'do'")
            return [condition, self.region(args)]
        if not self.take(r"reducer(?=\s*+\()"):
            return []
        pairs = []  # one per operand, where the block takes all accumulators first
        while self.take(r"\("):
            pairs.append(self.argument_names())
        return [self.region(tuple(name for side in zip(*pairs) for name in side))]


def _implied_reducer(name: str, scalar: Written, line: int) -> Region:
    """The region that `reduce ... applies name` leaves out."""
    args = ("left", "right")
    combine = Operation(("both",), args, line, "", name, {}, (scalar, scalar), (scalar,), ())
    return Region(args, (combine, Operation((), ("both",), line, "", "stablehlo.return", {}, (scalar,), (), ())))
