"""Reads the text form into drafts, line by line.

The scanner defines the grammar. For speed, one regex splits a common op line into parts, and the scanner reads each
distinct part once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ircli.formats.native.draft import (
    PLAN_KEYS,
    UNWRITTEN,
    UPDATE_HINT,
    InputDraft,
    LayoutDraft,
    ModuleDraft,
    OpDraft,
    OutputDraft,
    ProgramDraft,
    Reference,
    RegionDraft,
    Statement,
    TypeDraft,
    UseDraft,
    as_instance_name,
    as_known_size,
    as_number,
    origin_at,
)
from ircli.formats.native.text.scanner import CONSTANTS, NAME, NUMBER, PATH, STRING, Scanner, number
from ircli.formats.native.text.types import layout, type_
from ircli.ir import Attrs, IndexMap, Origin, Shard, Term
from ircli.ir.attrs import freeze
from ircli.ir.boxes import full_box
from ircli.support.documents.located import Table
from ircli.support.documents.version import check_version
from ircli.support.errors import InputError, Location, suggest
from ircli.support.limits import MAX_NESTING

T = TypeVar("T")
_Annotation = tuple[tuple[TypeDraft, ...], tuple[LayoutDraft | None, ...] | None]

_OPERAND = rf"(?:{NAME}|{NUMBER})(?=[,)])"
_COMMON_OP = (
    rf" *(?:(?P<names>{NAME}(?:, {NAME})*) = )?(?P<kind>{NAME})"
    rf"\((?P<operands>{_OPERAND}(?:, {_OPERAND})*)?"
    rf'(?:(?(operands), )(?P<attrs>{NAME}=(?:[^()"#]++|{STRING})*+))?\)'
    r'(?P<annotation>[^|"#{]*+)'
    rf"(?:\|(?: from (?P<file>{PATH}):(?P<line>[0-9]{{1,9}})(?= |$))?(?P<origin>.*))?"
)

_STATEMENTS = {
    "stands_for": "stands_for dp = {size: 4, step: 2}",
    "program": "program mlp mesh(dp=2, tp=2) {",
    "dim": "dim batch = 8",
    "mesh": "mesh m1(x=2) ranks(2, 3)",
    "group": "group tp = [0, 1]",
    "plan": "plan train = {loss: out0}",
    "input": "input x : f32[8@dp, 16] at(pp=0)",
    "param": "param w : f32[16, 32@tp] at(pp=0)",
    "output": "output y = h : f32[8@dp, 16]",
    "update": "update w = next_w",
    "module": "module mlp(x) {",
    "yield": "yield a, b",
    "}": "} else {",
}
_OP_HINT = "an op reads like: y = matmul(x, w) : f32[8@dp, 16]"
_USE_HINT = "a use reads like: h = use layer(x) as layers repeat 4"
_NO_ATTRS = Attrs()


class Parser:
    def __init__(self, file: str) -> None:
        self.file = file
        self.lines: Iterator[tuple[int, str]] = iter(())
        self.parts: dict[tuple[object, str], Any] = {}

    def programs(self, text: str) -> Iterator[ProgramDraft]:
        self.lines = enumerate(text.split("\n"), 1)
        announced = None
        for line_number, line_text in self.lines:
            line = Scanner(line_text, Location(self.file, line_number))
            if line.take("ircli"):
                check_version(line.value(), line.location)
                line.end()
                announced = line.location
            elif line.token:
                yield self.program(line)
                announced = None
        if announced:
            raise InputError("no program follows this line", announced, "is the file cut short?")

    def single_op(self, text: str, location: Location) -> Statement:
        """The op that an entry of a YAML program gives in the text form."""
        self.lines = enumerate(text.strip().split("\n"), location.line)
        op = next(self.statements(0), None)
        if op is None or isinstance(op, Scanner) or any(rest.strip() for _, rest in self.lines):
            raise InputError("an entry of `ops` must be one op", location, _OP_HINT)
        return op

    def statements(self, depth: int) -> Iterator[Statement | Scanner]:
        """The ops that follow, and a scanner on each line that is no op."""
        match_common_op = re.compile(_COMMON_OP).fullmatch
        for line_number, text in self.lines:
            location = Location(self.file, line_number)
            if (parts := match_common_op(text)) and (op := self.common_op(parts, location)):
                yield op
                continue
            line = Scanner(text, location, _OP_HINT)
            if line.token in _STATEMENTS and line.following not in ("=", ",", "("):
                line.usage = f"such a line reads like: {_STATEMENTS[line.token]}"
                yield line
            elif line.token:
                yield self.op(line, depth)

    # Programs

    def program(self, line: Scanner) -> ProgramDraft:
        header = _heading(line)
        inputs: list[InputDraft] = []
        ops: list[Statement] = []
        outputs: list[OutputDraft] = []
        modules = Table(line.location)
        for statement in self.statements(0):
            if not isinstance(statement, Scanner):
                ops.append(statement)
                continue
            keyword = statement.advance()
            if keyword == "}":
                statement.end()
                return ProgramDraft(header, inputs, ops, outputs, modules)
            if keyword in ("input", "param"):
                inputs.append(_input(statement, keyword == "param"))
            elif keyword in ("output", "update"):
                outputs += _outputs(statement, keyword == "update")
            elif keyword == "module":
                modules.add(statement.word("the module's name"), self.module(statement), statement.location)
            else:
                _declare(keyword, statement, header)
        raise InputError("this program is never closed", line.location, "end it with `}`; is the file complete?")

    def module(self, line: Scanner) -> ModuleDraft:
        args = line.enclosed("()", line.name)
        line.expect("{")
        line.end("each statement has a line of its own")
        params: list[InputDraft] = []
        body, closing = self.region("", [], line.location, 1, params)
        closing.end()
        return ModuleDraft(args, params, body.ops, body.yields, line.location, body.yielded_at or line.location)

    # Ops

    def common_op(self, parts: re.Match[str], location: Location) -> OpDraft | None:
        """None if a part is faulty. The scanner then reads the full line, and gives the better message."""
        names, kind, operands, attrs, annotation, file, line, origin = parts.groups()
        names = names.split(", ") if names else ()
        if not CONSTANTS.keys().isdisjoint(names):
            return None
        try:
            stored, *notes = self.part(_origin_clauses, origin, location) if origin else (None,)
            if file and stored:
                return None
            return OpDraft(
                names,
                kind,
                [_operand(word, location) for word in operands.split(", ")] if operands else (),
                self.part(_attrs, f"({attrs})", location) if attrs else _NO_ATTRS,
                *(self.part(_annotation, annotation, location) if annotation else ((), None)),
                origin_at(location, Location(file, int(line)) if file else stored, *notes),
            )
        except InputError:
            return None

    def part(self, read: Callable[[Scanner], T], text: str, location: Location) -> T:
        found: T | None = self.parts.get((read, text))
        if found is None:
            line = Scanner(text, location)
            found = read(line)
            line.end()
            self.parts[read, text] = found
        return found

    def op(self, line: Scanner, depth: int) -> Statement:
        names = []
        if line.following != "(" and not _is_use(line):
            names = line.separated(line.name)
            if not line.take("="):
                first = line.tokens[0]
                near = line.index == 1 and (hint := suggest(first, _STATEMENTS)).startswith("did")
                raise line.expected("`=`", hint if near else None)
        if _is_use(line):
            return _use(names, line)
        kind = line.word("an op")
        operands, attrs = _arguments(line)
        types, needs = _annotation(line)
        opening = _region_opening(line)
        origin = _origin(line)
        regions = []
        while opening:
            region, line = self.region(*opening, line.location, depth + 1)
            regions.append(region)
            opening = _region_opening(line)
            line.end()
        return OpDraft(names, kind, operands, attrs, types, needs, origin, regions)

    def region(
        self,
        name: str,
        args: list[tuple[str, TypeDraft]],
        opened: Location,
        depth: int,
        params: list[InputDraft] | None = None,
    ) -> tuple[RegionDraft, Scanner]:
        """The region, and the rest of the line that closes it. A module's body also adds to its `params`."""
        if depth > MAX_NESTING:
            raise InputError(f"regions are nested more than {MAX_NESTING} deep", opened, "check that each has its `}`")
        what = "region" if params is None else "module"
        ops: list[Statement] = []
        yields: list[Reference] = []
        yielded_at = None
        for statement in self.statements(depth):
            if isinstance(statement, Scanner) and statement.take("}"):
                return RegionDraft(name, args, ops, yields, yielded_at), statement
            if yielded_at:
                raise InputError(f"`yield` must be the last line of its {what}", yielded_at, "follow it with `}`")
            if not isinstance(statement, Scanner):
                ops.append(statement)
            elif params is not None and statement.take("param"):
                params.append(_input(statement, True))
            elif statement.take("yield"):
                yields = statement.separated(statement.reference) if statement.token else []
                yielded_at = statement.location
                statement.end()
            else:
                hint = f"close the {what} of line {opened.line} with `}}` first"
                if params is not None and statement.token == "update":
                    hint = UPDATE_HINT
                raise InputError(f"`{statement.token}` cannot stand in a {what}", statement.location, hint)
        raise InputError(f"this {what} is never closed", opened, "end it with `}`")


def _is_use(line: Scanner) -> bool:
    return line.token == "use" and line.following not in ("", "=", ",", "(", ")")


def _use(names: list[str], line: Scanner) -> UseDraft:
    line.usage = _USE_HINT
    line.expect("use")
    module = line.word("a module")
    operands, attrs = _arguments(line)
    if attrs:
        raise InputError("a module takes no attributes", line.location, "it sees the named sizes of `dims`")
    found: dict[str, Any] = {}
    while keyword := line.clause(("as", "repeat"), found):
        found[keyword] = (
            line.word("a name") if keyword == "as" else as_known_size(line.value(), "`repeat`", line.location)
        )
    line.end()
    name = as_instance_name(found.get("as", module), "`as`", line.location)
    return UseDraft(names, module, operands, name, found.get("repeat"), line.location)


def _heading(line: Scanner) -> Table:
    line.usage = f"a program starts like: {_STATEMENTS['program']}"
    header = Table(line.location)
    line.expect("program")
    if line.token != "{" and line.following != "(":
        header["name"] = line.word("the program's name")
    while keyword := line.clause(("mesh", "ranks", "rank", "world"), header):
        if keyword == "mesh":
            header[keyword] = _mesh_axes(line)
        else:
            header[keyword] = line.enclosed("()", line.value) if keyword == "ranks" else line.argument(line.value)
    line.expect("{")
    line.end("each statement has a line of its own")
    return header


def _mesh_axes(line: Scanner) -> Table:
    return line.pairs("()", "=", lambda: line.word("a mesh axis"), line.value)


def _declare(keyword: str, line: Scanner, header: Table) -> None:
    """Adds a `dim`, `mesh`, `group`, `stands_for` or `plan` line to the header."""
    if keyword in ("yield", "program"):
        hint = "a program's results are its `output` lines" if keyword == "yield" else "close the last one with `}`"
        raise InputError(f"`{keyword}` cannot stand here", line.location, hint)
    name = line.word("a name")
    if keyword == "mesh":
        value = Table(line.location)
        value["axes"] = _mesh_axes(line)
        if line.take("ranks"):
            value["ranks"] = line.enclosed("()", line.value)
    else:
        line.expect("=")
        value = line.value()
    line.end()
    if keyword != "plan":
        key = {"dim": "dims", "mesh": "meshes", "group": "groups"}.get(keyword, keyword)
        header.setdefault(key, Table(line.location)).add(name, value, line.location)
    elif name in PLAN_KEYS:
        header.add(name, value, line.location)
    else:
        raise InputError(f"unknown key {name!r} of the plan", line.location, suggest(name, PLAN_KEYS))


def _input(line: Scanner, param: bool) -> InputDraft:
    value = line.name()
    line.expect(":")
    written = type_(line)
    readers: dict[str, Callable[[], Any]] = {
        "name": lambda: line.argument(line.name),
        "aliases": lambda: tuple(line.enclosed("()", line.name)),
        "init": lambda: as_number(line.argument(line.value), "`init`", line.location),
        "stop_gradient": lambda: True,
        "piece": lambda: _shard(line),
    }
    found: dict[str, Any] = {}
    while keyword := line.clause(readers, found):
        found[keyword] = readers[keyword]()
    origin = _origin(line, suggest(line.token, readers) if line.at_word else None)
    name, shard = found.pop("name", value), found.pop("piece", None)
    return InputDraft(value, name, written, param, origin, shard=shard, **found)


def _outputs(line: Scanner, update: bool) -> list[OutputDraft]:
    def output() -> tuple[str, Reference, TypeDraft, Shard | None]:
        name = line.name()
        value = line.reference() if line.take("=") else name
        written = type_(line) if line.take(":") else UNWRITTEN
        return name, value, written, _shard(line) if line.take("piece") else None

    found = line.separated(output)
    origin = _origin(line)
    return [OutputDraft(name, value, written, update, origin, shard) for name, value, written, shard in found]


def _shard(line: Scanner) -> Shard:
    """`[0:4 of 8, 0:16 of 16] term(sum, 0 of 2)`, or `([8, 16] from 3, 4 by 32, 2 by 1)`"""

    def of(what: str) -> tuple[int, int]:
        part = line.count(what)
        line.expect("of")
        return part, line.count("a size")

    def span() -> tuple[int, int, int]:
        start = line.count("a start")
        line.expect(":")
        return start, *of("a stop")

    def term() -> Term:
        reduce = line.word("a reduction")
        line.expect(",")
        return Term(reduce, *of("a term's number"))

    def strided() -> Shard:
        shape = tuple(line.enclosed("[]", lambda: line.count("a size")))
        line.expect("from")
        offset, dims = line.count("an offset"), []
        while line.take(","):
            size = line.count("a size")
            line.expect("by")
            dims.append((size, line.count("a stride")))
        return Shard(shape, full_box(shape), elements=IndexMap.of(offset, dims))

    if line.token == "(":
        shard = line.argument(strided)
    else:
        spans = line.enclosed("[]", span)
        shard = Shard(tuple(size for *_, size in spans), tuple((start, stop) for start, stop, _ in spans))
    terms = []
    while line.take("term"):
        terms.append(line.argument(term))
    return shard._replace(pending=tuple(terms))


def _operand(word: str, location: Location) -> Reference:
    if word in CONSTANTS:
        return as_number(CONSTANTS[word], "an operand", location)
    return number(word, location) if word[0] in "0123456789+-." else word


def _arguments(line: Scanner, depth: int = 0) -> tuple[list[Reference | OpDraft], Attrs]:
    if depth > MAX_NESTING:
        raise InputError(f"calls are nested more than {MAX_NESTING} deep", line.location, "name some of their results")
    operands: list[Reference | OpDraft] = []
    attrs = Table(line.location)

    def argument() -> None:
        if line.following == "=":
            key = line.word("an attribute")
            line.advance()
            attrs.add(key, line.value(), line.location)
        elif attrs or line.token == "[":
            raise line.expected("an attribute's name", "attributes have names and come last: sum(x, axis=[0, 1])")
        elif _is_use(line):
            raise InputError("a `use` cannot be nested", line.location, "give it a line of its own")
        elif line.following == "(":
            kind = line.word("an op")
            operands.append(OpDraft((), kind, *_arguments(line, depth + 1), (), None, Origin(line.location)))
        else:
            operands.append(line.reference())

    line.enclosed("()", argument)
    return operands, freeze(attrs)


def _attrs(line: Scanner) -> Attrs:
    return _arguments(line)[1]


def _annotation(line: Scanner) -> _Annotation:
    types = tuple(line.separated(lambda: type_(line))) if line.take(":") else ()
    if not line.take("needs"):
        return types, None
    return types, tuple(line.enclosed("()", lambda: None if line.take("_") else layout(line)))


def _region_opening(line: Scanner) -> tuple[str, list[tuple[str, TypeDraft]]] | None:
    if "{" not in line.tokens[line.index :]:
        return None
    name = line.word("a region's name, such as `then` or `body`")
    args = []
    if line.token == "(":
        args = line.enclosed("()", lambda: (line.name(), type_(line) if line.take(":") else UNWRITTEN))
    line.expect("{")
    return name, args


def _origin(line: Scanner, hint: str | None = None) -> Origin:
    """Reads the rest of the line."""
    origin = origin_at(line.location, *(_origin_clauses(line) if line.take("|") else ()))
    line.end(hint)
    return origin


def _origin_clauses(line: Scanner) -> tuple[Any, ...]:
    """The stored location, the module, the phase, the reason and the step."""
    found: dict[str, Any] = {}
    while keyword := line.clause(("from", "in", "phase", "step", "why"), found):
        found[keyword] = line.count("a step") if keyword == "step" else line.word("a name, or text in quotes")
        if keyword == "from":
            found[keyword] = Location(found[keyword], line.count("a line number") if line.take(":") else 0)
    line.end('an origin reads like: | from model.py:12 in layers.0 phase backward why "..."')
    notes = found.get("in", ""), found.get("phase", "forward"), found.get("why", ""), found.get("step", 0)
    return found.get("from"), *notes
