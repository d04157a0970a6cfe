"""Parses PIR as Paddle prints it. Attribute and type text repeats, so each distinct text is parsed once."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from ircli.formats.paddle.meshes import Meshes, fit_hint, parse_hint
from ircli.formats.paddle.parsing.digits import LIMITS, check_digits
from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, DumpType, Placement, Record, Region, Traits
from ircli.ir import Layout, Mesh
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_NESTING

_OP = re.compile(r'\(([^()]*)\) = "(?:pd_op\.)?([\w.]+)" *(?:\[id:\d+\] *)?\(([^()]*)\) ?')
_ID = re.compile(r"%(\w+)")
_STRING = r'"(?:[^"\\]|\\.)*"'
_TAG = r"(?:\([A-Za-z][\w.]*\))?+"  # the 3.0 betas print a value's type before it
_FLAT_LIST = rf'\[(?:[^\[\]"]|{_STRING})*+\]'
_LIST = rf'\[(?:[^\[\]"]|{_STRING}|{_FLAT_LIST})*+\]'
_ATTR = re.compile(rf'([\w@.]+):{_TAG}({_STRING}|{_LIST}|[^,"\[\]{{}}]+|(?=\{{))(?:,|$|(?=\{{))')
_ELEMENT = re.compile(rf'{_TAG}({_STRING}|{_FLAT_LIST}|[^,"]+)')
_NUMBER = re.compile(r"-?(?:\d++\.?\d*+(?:e[-+]?\d+)?|inf|nan)")
_TYPE = r"<<NULL TYPE>>|[\w.]+(?:<[^<>]*>)?"
_TYPES = re.compile(rf"(?:vec\[((?:(?:{_TYPE}),?)*+)\]|({_TYPE}))(?:, |$)")
_TENSOR = re.compile(r"(?:builtin\.|pd_dist\.)?tensor<((?:-?\d+x)*)(\w+)(?:, *(.*))?>")
_MESH = re.compile(r"shape:\[([\d,]*)\],process_ids:\[([\d,]*)\]")
_MAPPING = re.compile(r"dims_mappings:\[((?:-?\d+,?|\[[-\d,]*\],?)*+)\]")
_PARTIAL = re.compile(r"partial\((\d+),(\w+)\)")
_OPERAND = re.compile(r"operand\(\d+\):\{([^{}]*)\}")
_MODULE = re.compile(r',struct_name:"(/[^"\\,]*+)"(?=,|$)')
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_DUMP_HINT = "give all of `str(program)`, as Paddle 3 prints it"


def parse(text: str, file: str) -> list[Record]:
    parser = _Parser(text)
    try:
        records = parser.program()
    except InputError as error:
        raise InputError(error.message, Location(file, parser.line), error.hint or _DUMP_HINT) from None
    except ValueError:
        raise InputError("cannot read a number of this line", Location(file, parser.line), _DUMP_HINT) from None
    if "+" in text:  # in an exponent
        check_digits(records, file)
    return records


def _ints(text: str, separator: str = ",") -> tuple[int, ...]:
    return tuple(int(entry) for entry in text.split(separator) if entry)


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:40] + "...")


class _Parser:
    def __init__(self, text: str) -> None:
        self.line = 0
        self.lines = self._lines(text)
        self.meshes = Meshes()
        self.traits = cache(self._traits)
        self.value = cache(self._value)
        self.types = cache(self._types)
        self.placement = cache(self._placement)
        self.layout = cache(self._layout)

    def _lines(self, text: str) -> Iterator[str]:
        for number, line in enumerate(text.split("\n"), 1):
            if (line := line.strip()) and line[0] != "#":
                self.line = number
                yield line

    def program(self) -> list[Record]:
        if next(self.lines, None) != "{":
            raise InputError("a printed Paddle program starts with a line that holds only `{`")
        region, closer = self.region(0)
        if closer != "}" or region.args or next(self.lines, None) is not None:
            raise InputError("there is text outside the program's braces")
        return region.ops

    def region(self, depth: int) -> tuple[Region, str]:
        """The ops up to the line that closes the block, and that line."""
        if depth > MAX_NESTING:
            raise InputError(f"blocks are nested more than {MAX_NESTING} deep")
        region = Region([], [])
        for line in self.lines:
            if line[0] == "}":
                return region, line
            if line[0] == "^" and not region.ops:
                region.args.extend(_ID.findall(line))
                continue
            if line.startswith("%kwarg_"):  # an argument of the whole program, of which no type is printed
                name, types = line[1:].partition(" ")[0], (Declared((), "f32"),)
                region.ops.append(Record("keyword argument", [], [name], types, self.traits(""), self.line, []))
                continue
            record = self.op(line)
            region.ops.append(record)
            closer = "} else {" if line[-1] == "{" else "}"
            while closer == "} else {":
                inner, closer = self.region(depth + 1)
                record.regions.append(inner)
            if closer != "}":
                raise InputError(f"cannot read {_excerpt(closer)} as the end of a block")
        raise InputError("the program ends before its closing `}`", hint="the file is cut short; dump it again")

    def op(self, line: str) -> Record:
        head = _OP.match(line)
        if head is None:
            raise InputError(f"cannot read {_excerpt(line)} as an op")
        results, name, operands = _ID.findall(head[1]), head[2], _operands(head[3])
        rest = line[head.end() :]
        if rest == "{":  # a loop has neither attributes nor types
            return Record(name, operands, results, (None,) * len(results), self.traits(""), self.line, [])
        front, arrow, back = rest.rpartition(" ->")
        end = len(front) - 1 if front.endswith("}") else front.rfind("} : (")
        if not arrow or end < 1 or front[0] != "{":
            raise InputError(f"{name} lacks its attributes or its types", hint="is the line cut short?")
        types = self.types(back.removesuffix("{").strip())
        if len(types) != len(results):
            raise InputError(f"{name} has {len(results)} results, but {len(types)} result types")
        return Record(name, operands, results, types, self.traits(front[1:end]), self.line, [])

    def _traits(self, text: str) -> Traits:
        """Layers differ only in their module, so the rest is parsed once for all."""
        if text.count("struct_name:") == 1 and (module := _MODULE.search(text)):
            return self.traits(text[: module.start()] + text[module.end() :]).in_module(module[1])
        attrs: dict[str, Any] = {}
        position = 0
        while position < len(text):
            found = _ATTR.match(text, position)
            if found and found[1] in attrs:
                raise InputError(f"the attribute {found[1]} is given twice", hint="keep one")
            if found and found[2]:
                attrs[found[1]], position = self.value(found[2]), found.end()
                continue
            end = text.find("}", text.find("chunk_id:", position))
            if not found or found[1] != "op_dist_attr" or end < position:
                raise InputError(f"cannot read the attribute {_excerpt(text[position:])}")
            attrs[found[1]], position = self.placement(text[found.end() : end]), end + 2
        return Traits.of(attrs)

    def _value(self, text: str) -> Any:
        if text[0] == '"':
            return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text[1:-1])
        if text[0] == "[":
            return tuple(self.value(entry.strip() or entry) for entry in _ELEMENT.findall(text[1:-1]))
        if text.removeprefix("-") in LIMITS:
            return LIMITS[text.removeprefix("-")] * (-1 if text[0] == "-" else 1)
        if _NUMBER.fullmatch(text):
            return int(text) if text.lstrip("-").isdigit() else float(text)
        return {"true": True, "false": False}.get(text, text)

    def _types(self, text: str) -> tuple[DumpType, ...]:
        types: list[DumpType] = []
        position = 0
        while position < len(text):
            found = _TYPES.match(text, position)
            if found is None:
                raise InputError(f"cannot read the type {_excerpt(text[position:])}")
            if found[2]:
                types.append(self.tensor(found[2]))
            else:
                types.append(DeclaredVector(tuple(map(self.tensor, re.findall(_TYPE, found[1])))))
            position = found.end()
        return tuple(types)

    def tensor(self, text: str) -> Declared | None:
        found = _TENSOR.fullmatch(text)
        if found is None:
            return None if text == "<<NULL TYPE>>" else Declared((), text)
        shape = _ints(found[1], "x")
        return Declared(
            shape, "bool" if found[2] == "b" else found[2], fit_hint(self.layout(found[3] or ""), len(shape))
        )

    def mesh(self, text: str) -> Mesh | None:
        grid = _MESH.search(text)
        return self.meshes.intern(_ints(grid[1]), _ints(grid[2])) if grid else None

    def _layout(self, text: str) -> Layout | None:
        mesh, mapping = self.mesh(text), _MAPPING.search(text)
        if mesh is None or mapping is None:
            return Layout(mesh) if mesh else None
        axes = [_ints(entry.strip("[]")) for entry in re.findall(r"\[[^\]]*\]|-?\d+", mapping[1])]
        return parse_hint(mesh, axes, [(int(axis), kind) for axis, kind in _PARTIAL.findall(text)])

    def _placement(self, text: str) -> Placement:
        needs = (tuple(map(self.layout, operand.split("mesh_")[1:])) for operand in _OPERAND.findall(text))
        return Placement(self.mesh(text), tuple(needs))


def _operands(text: str) -> list[str | None]:
    operands: list[str | None] = []
    for entry in text.split(", "):
        entry = entry.rpartition("=")[2]  # a loop labels its operands
        if entry[:1] == "%":
            operands.append(entry[1:])
        elif entry == "<<NULL VALUE>>":
            operands.append(None)
        elif entry:
            raise InputError(f"cannot read the operand {_excerpt(entry)}")
    return operands
