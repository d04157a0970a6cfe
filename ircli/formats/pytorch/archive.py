"""The zip archive of a `.pt2` file: its graph as JSON, and where each weight is stored."""

from __future__ import annotations

import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ircli.ir import Shape
from ircli.support.archives import ZIP_FAULTS, open_archive, read_member, require_memory
from ircli.support.documents.json import load_json
from ircli.support.errors import InputError, Location
from ircli.support.files import os_errors
from ircli.support.limits import MAX_FILE_BYTES
from ircli.support.units import format_bytes
from ircli.support.warning_policy import warn

Json = dict[str, Any]

SCHEMA = (8, 20)  # that of PyTorch 2.13
DTYPES = {
    1: "u8",
    2: "i8",
    3: "i16",
    4: "i32",
    5: "i64",
    6: "f16",
    7: "f32",
    8: "f64",
    12: "bool",
    13: "bf16",
    34: "u32",
}
STRIDED = 7  # the code of the one layout that is not sparse or opaque

_FAULTS = (*ZIP_FAULTS, ArithmeticError, AttributeError, LookupError, TypeError)
_TENSOR_IN_MEMO = ("TUPLE", "BINPUT", "REDUCE", "BINPUT")
_TENSOR_KINDS = ("weights", "constants")
_AGAIN = "copy or export the file again"
_EXPORT = "write it with torch.export.save(torch.export.export(model, example_inputs), path)"


class Stored(NamedTuple):
    """A tensor as a view of the archive's `member`. Tied weights are equal as `Stored`."""

    member: str
    dtype: str
    shape: Shape
    strides: Shape
    offset: int


def _root(archive: zipfile.ZipFile) -> str | None:
    marker = "archive_format"
    return next((name.removesuffix(marker) for name in archive.namelist() if name.split("/")[-1] == marker), None)


class Archive:
    """Reads a member only when it is asked for, so a large model costs no more than its graph."""

    def __init__(self, source: bytes | Path, file: str) -> None:
        self.file = file
        with self.reading():
            self._zip = open_archive(source)
        root = _root(self._zip)
        if root is None:
            if any(name.endswith("serialized_exported_program.json") for name in self._zip.namelist()):
                raise self._older("its program in serialized_exported_program.json")
            from_torch = any(name.endswith(".pkl") for name in self._zip.namelist())
            hint = f"for a PyTorch model, {_EXPORT}" if from_torch else "give tensors with --inputs"
            raise InputError("this is a zip archive, not a program", Location(file), hint)
        self._root = root
        self._members = {name.removeprefix(root) for name in self._zip.namelist()}
        with self.reading():
            if (version := self.read("archive_version").strip()) != b"0":
                raise self._newer(f"archive version {version.decode():.20}")
        self._models = sorted(name[7:-5] for name in self._members if name[:7] + name[-5:] == "models/.json")
        if len(self._models) != 1:
            message = f"this archive holds {len(self._models)} exported programs, where one is needed"
            raise InputError(message, Location(file), _EXPORT)
        for kind in _TENSOR_KINDS:
            if f"data/{kind}/{self._models[0]}.pt" in self._members:
                raise self._older(f"all its {kind} in one pickle")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns what goes wrong with bytes or JSON that PyTorch cannot have written into one error."""
        with os_errors("read", self.file):
            try:
                yield
            except _FAULTS as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise InputError(f"this archive is damaged: {cause!s:.200}", Location(self.file), _AGAIN) from error
            except InputError as error:
                raise error.at(Location(self.file)) from None

    def read(self, member: str) -> bytes:
        """A member that holds no weights."""
        if self._size(member) > MAX_FILE_BYTES:
            message = f"{member} unpacks to more than the limit of {format_bytes(MAX_FILE_BYTES)}"
            raise InputError(message, Location(self.file), "check that this is the right file")
        return read_member(self._zip, self._root + member)

    def read_data(self, member: str) -> bytes:
        require_memory(self._size(member), member, self.file)
        return read_member(self._zip, self._root + member)

    def _size(self, member: str) -> int:
        if member not in self._members:
            raise KeyError(member)
        return self._zip.getinfo(self._root + member).file_size

    def _json(self, member: str) -> Json:
        text = self.read(member).decode()
        try:
            document: Json = load_json(text, member, _AGAIN)
        except InputError as error:
            raise ValueError(f"{member}: {error.message}") from None
        return document

    def _newer(self, what: str) -> InputError:
        message = f"this file has {what}, which is newer than this ircli reads"
        return InputError(message, Location(self.file), "update ircli, or export the model with PyTorch 2.13")

    def _older(self, what: str) -> InputError:
        message = f"this file has {what}, which is older than ircli reads"
        return InputError(message, Location(self.file), "export the model again with PyTorch 2.13")

    def exported_program(self) -> Json:
        model = self._json(f"models/{self._models[0]}.json")
        major, minor = model["schema_version"]["major"], model["schema_version"]["minor"]
        if major > SCHEMA[0]:
            raise self._newer(f"export schema {major}.{minor}")
        if major < SCHEMA[0]:
            raise self._older(f"export schema {major}.{minor}")
        if minor > SCHEMA[1]:  # a minor version only adds, and what is unknown is refused where it is met
            warn(
                "newer-schema",
                f"export schema {major}.{minor} is newer than {major}.{SCHEMA[1]}, the last that ircli knows",
                Location(self.file),
            )
        return model

    @property
    def big_endian(self) -> bool:
        return "byteorder" in self._members and self.read("byteorder").strip() == b"big"

    def example_identities(self) -> list[int]:
        """A number for each tensor of the example inputs, equal where it is one object. Empty if the file lacks them.

        The pickle is only scanned. A tensor is a call on many arguments, and a repeat fetches it from the memo.
        """
        from pickletools import genops

        member, found = f"data/sample_inputs/{self._models[0]}.pt", list[int]()
        if member not in self._members or not self._size(member):
            return found
        examples = open_archive(self.read_data(member))
        pickled = next((name for name in examples.namelist() if name.endswith("/data.pkl")), "data.pkl")
        recent: deque[str] = deque(maxlen=4)
        for opcode, slot, _ in genops(read_member(examples, pickled)):
            recent.append(opcode.name.removeprefix("LONG_"))
            if tuple(recent) == _TENSOR_IN_MEMO or (recent[-1] == "BINGET" and slot in found):
                found.append(int(slot or 0))
        return found

    def tensors(self) -> dict[str, Stored]:
        """The parameters, buffers and constants whose plain data is here. Those of the meta device have none."""
        found = {}
        for kind in _TENSOR_KINDS:
            for name, entry in self._json(f"data/{kind}/{self._models[0]}_{kind}_config.json")["config"].items():
                meta = entry["tensor_meta"]
                if entry["use_pickle"] or not meta or meta["device"]["type"] == "meta":
                    continue
                if meta["dtype"] in DTYPES and meta["layout"] == STRIDED:
                    shape, strides = (tuple(size["as_int"] for size in meta[key]) for key in ("sizes", "strides"))
                    member, offset = f"data/{kind}/{entry['path_name']}", meta["storage_offset"]["as_int"]
                    if len(shape) != len(strides) or any(
                        type(n) is not int or n < 0 for n in (*shape, *strides, offset)
                    ):
                        raise ValueError(f"the sizes and strides of {name!r} describe no tensor")
                    found[name] = Stored(member, DTYPES[meta["dtype"]], shape, strides, offset)
        return found
