"""Finds the programs at a path, tells their form by content, and hands each to its reader."""

import re
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ircli.formats.options import ReadOptions
from ircli.formats.rank_folders import RANK_FILE, guard_reading
from ircli.ir import ONE_RANK, Mesh, Program
from ircli.support.decoding import decode_loosely, normalize_lines, refuse_stray_bytes, strip_paste_marks
from ircli.support.errors import InputError, Location
from ircli.support.files import STANDARD_STREAM, display_name, os_errors, read_bytes


class Foreign(NamedTuple):
    """A framework's form. `module` has `read(content, file, options) -> Program`, and is imported when needed."""

    module: str
    start: str = ""  # a pattern for how its text begins

    def read(self, content: str | bytes | Path, file: str, options: ReadOptions) -> Program:
        """A reader that finds a mesh in its file resizes it itself. Otherwise the options supply one."""
        program: Program = import_module(self.module).read(content, file, options)
        if options.mesh and program.mesh is ONE_RANK and program.rank is None:
            return program.replace(mesh=Mesh.of(options.mesh))
        return program


_ZIP_MAGIC = b"PK\x03\x04"
_PYTORCH = Foreign("ircli.formats.pytorch")
_STABLEHLO = Foreign(
    "ircli.formats.stablehlo",
    r"(?:\s++|//.*+|#.*+|at #loc\d++)*?"
    r'(?:module\s*+[@{a/]|"builtin\.module"|"?(?:func\.func|sdy\.mesh)\b|#loc\d*\s*+=\s*+(?:loc\b|//)|!\w+\s*+=)',
)
_PADDLE = Foreign("ircli.formats.paddle", r'(?:[\s{]++|#.*+)*+(?:\^kw:|\([%\w, ]*\) = "\w+\.)')
_PADDLE_JSON = Foreign("ircli.formats.paddle", r'(?s)\s*+\{.*?"magic"\s*:\s*"pir"')

# The first line that is no comment. A file that lacks its heading goes to the parser too, which says so.
_TEXT_FORM = r"(?:\s++|#.*+)*+(?:(?:ircli|program|input|param)[ \t]++[^\s:]|program\{|[\w., ]++= )"


def read_all(path: str | Path, options: ReadOptions) -> list[Program]:
    """The programs in a file, a stream or a folder, with their plans still unchecked."""
    with os_errors("read", path):
        is_folder = str(path) != STANDARD_STREAM and Path(path).is_dir()
        is_archive = str(path) != STANDARD_STREAM and _is_zip_file(Path(path))
    if is_archive:  # read where it lies, since nearly all of it is weights
        return [_PYTORCH.read(Path(path), str(path), options)]
    if is_folder:
        return _read_folder(Path(path), options)
    return parse_all(read_bytes(path), display_name(path), options)


def _is_zip_file(path: Path) -> bool:
    if not path.is_file():  # a pipe could not be read twice
        return False
    with path.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def _find_foreign_form(text: str) -> Foreign | None:
    return next((form for form in (_STABLEHLO, _PADDLE, _PADDLE_JSON) if re.match(form.start, text)), None)


def _may_be_log(text: str) -> bool:
    """A quick test, which spares the common files a search line by line."""
    if not re.search(r"[{][^\S\n]*+[\n\x1b]", text):
        return False
    if foreign := _find_foreign_form(text):
        if re.match(r"\s*(?:\}|#\w+ = )", text.rstrip().rpartition("\n")[2]):
            return False
        # A log is searched by its lines, which mean nothing in MLIR.
        return not (foreign is _STABLEHLO and import_module(f"{foreign.module}.parser").is_whole(text))
    return not re.match(r"(?:\s++|#.*+)*+(?:ircli \d|program .*\{)", text)  # people write this form: no line may go


def parse_all(content: str | bytes, file: str, options: ReadOptions) -> list[Program]:
    if isinstance(content, bytes) and content.startswith(_ZIP_MAGIC):
        return [_PYTORCH.read(content, file, options)]
    text = decode_loosely(content, file) if isinstance(content, bytes) else normalize_lines(content)
    text = strip_paste_marks(text)
    if _may_be_log(text):
        from ircli.formats.logs import extract_from_log

        text = extract_from_log(text, file)
    text = refuse_stray_bytes(text, file)
    if foreign := _find_foreign_form(text):
        return [foreign.read(text, file, options)]
    from ircli.formats.native.assembler import assemble

    if re.match(_TEXT_FORM, text):
        from ircli.formats.native.text.parser import Parser

        drafts = Parser(file).programs(text)
    else:
        from ircli.formats.native.yaml_reader import read_drafts

        drafts = read_drafts(text, file)
    programs = [assemble(draft, file, options) for draft in drafts]
    if not programs:
        hint = (
            "if it comes from a pipe, see whether the command before failed" if file == "<stdin>" else "check the path"
        )
        raise InputError("there is no program here: the input is empty", Location(file), hint)
    return programs


def _read_folder(folder: Path, options: ReadOptions) -> list[Program]:
    with guard_reading(folder):
        return [read_rank(path, rank, options) for rank, path in sorted(list_rank_files(folder).items())]


def list_rank_files(folder: Path) -> dict[int, Path]:
    with os_errors("read", folder):
        paths = sorted(folder.iterdir())
    files: dict[int, Path] = {}
    for path in paths:
        named = RANK_FILE.fullmatch(path.name)
        if named and (first := files.setdefault(int(named[1]), path)) is not path:
            message = f"{first.name} and {path.name} are both files of rank {int(named[1])}"
            raise InputError(message, Location(str(folder)), "remove the one that is out of date")
    if not files:
        hint = "name a program file, or a folder that `ircli partition --all-ranks -o` wrote"
        raise InputError("this folder has no rank<N>.* files", Location(str(folder)), hint)
    return files


def read_rank(path: Path, rank: int, options: ReadOptions) -> Program:
    program, *others = parse_all(read_bytes(path), str(path), options)
    if others:
        held = "several programs"
    elif program.rank != rank:
        held = "a whole program" if program.rank is None else f"rank {program.rank}"
    else:
        return program
    hint = "each rank<N>.* file holds one program, which states `rank` N and `world`; Paddle's need groups.json"
    raise InputError(f"this file is named for rank {rank}, but holds {held}", Location(str(path)), hint)
