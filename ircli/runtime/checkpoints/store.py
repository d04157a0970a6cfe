"""Checkpoints: each rank's shards of the parameters and the state, and an index that says where each shard lies.

A file of shards is named after its content, and the index is replaced last. So at any moment the folder holds one
complete checkpoint: the old or the new.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.formats.tensors import load_tensors
from ircli.ir import Box, IllFormed, Output, Program, TensorType, dtypes
from ircli.ir.boxes import extent, fits, full_box, volume
from ircli.ir.ports import global_type, shard_of, tied_names
from ircli.runtime.arrays import Array, box_slices, dtype_of
from ircli.runtime.checkpoints.saved_files import path_inside, safetensors_bytes
from ircli.runtime.inputs.optimizer_state import format_names
from ircli.support.documents.json import load_json
from ircli.support.errors import InputError, Location
from ircli.support.files import os_errors, read_text, real_path, write_files, write_together
from ircli.support.staging import Access, Turn

INDEX = "checkpoint.json"
VERSION = 1
_SHARD_FILE = re.compile(r"rank\d+_([0-9a-f]{16})\.safetensors")


def holdings(programs: Sequence[Program]) -> dict[str, dict[Box, int]]:
    """For each tensor that is kept between steps, its boxes and the first rank that holds each."""
    updated: dict[str, dict[Box, int]] = {}
    read: dict[str, dict[Box, int]] = {}
    tied = tied_names(programs)
    for program in programs:
        params = [entry for entry in program.inputs if entry.param]
        for boxes, ports in ((updated, _updates(program)), (read, params)):
            for port in ports:
                if shard_of(port).elements:
                    message = f"a checkpoint holds boxes, and this shard of {port.name!r} is none"
                    raise InputError(message, port.location, "use --inputs and -o")
                name = tied.get(port.name, (port.name,))[0]
                boxes.setdefault(name, {}).setdefault(shard_of(port).box, program.rank or 0)
    return read | updated


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]


def files_of(folder: str | Path) -> list[Path]:
    with os_errors("read", folder):
        paths = sorted(Path(folder).iterdir()) if Path(folder).is_dir() else []
    return [path for path in paths if path.name == INDEX or _SHARD_FILE.fullmatch(path.name)]


class Saving:
    """A checkpoint to come. Raises InputError at once if it cannot be saved, so that no work is lost to it."""

    def __init__(self, folder: str | Path, programs: Sequence[Program], resume: str | Path | None) -> None:
        self._folder, self._programs, self._resume = folder, programs, resume
        self._held, self._tied = holdings(programs), tied_names(programs)
        if not self._held:
            raise InputError("the program has no parameters or state to save", hint="leave out --save")
        self._replaced = self._index_if_all_is_kept()

    def _index_if_all_is_kept(self) -> object:
        if not path_inside(self._folder, INDEX).exists():
            return None
        ports = [port for each in self._programs for side in (each.inputs, _updates(each)) for port in side]
        types = {name: global_type(port) for port in ports for name in self._tied.get(port.name, (port.name,))}
        kept = {name: types[first] for first in self._held for name in self._tied.get(first, (first,))}
        with _read_index(self._folder) as entries:
            lost = [
                entry["names"][0]
                for entry in entries
                if not any(name in kept and _has_room(kept[name], entry) for name in entry["names"])
            ]
        if lost:
            message = f"saving here would drop {format_names(lost)}, which the program lacks or holds in another type"
            raise InputError(message, Location(str(self._folder)), "save to another folder")
        return entries

    def write(self, tensors: Mapping[str, Array]) -> None:
        """Shards the global `tensors` as the programs do. A replica is stored once, and nothing stays partial."""
        folder = self._folder
        with write_together() as staging, os_errors("write", folder):
            staging.lock(real_path(folder))
            continues = self._resume is not None and real_path(self._resume) == real_path(folder)
            if self._index_if_all_is_kept() != self._replaced and continues:
                message = "another run has saved here since this one resumed, and its step would be lost"
                raise InputError(message, Location(str(folder)), "run the step again")
            old, written = files_of(folder), set()
            access = Access.of(old) or self._access_of_resumed()
            described, by_rank = self._assign_shards(tensors)
            for rank, shards in sorted(by_rank.items()):
                data = safetensors_bytes({key: tensors[name][box_slices(box)] for key, (name, box) in shards.items()})
                written.add(file := f"rank{rank}_{_digest(data)}.safetensors")
                write_files({path_inside(folder, file): data}, durable=True, access=access)
                for key, (name, box) in shards.items():
                    described[name]["pieces"].append({"file": file, "key": key, "box": box})
            document = json.dumps({"ircli": VERSION, "world": len(self._programs), "tensors": [*described.values()]})
            write_files({path_inside(folder, INDEX): document + "\n"}, durable=True, turn=Turn.LAST, access=access)
            for path in old:
                if path.name not in {INDEX, *written}:
                    staging.remove(real_path(folder) / path.name, Turn.LAST)

    def _access_of_resumed(self) -> Access | None:
        """What comes of a private checkpoint is private."""
        access = None if self._resume is None else Access.of(files_of(self._resume))
        return access._replace(mode=access.mode | 0o600) if access and ~access.mode & 0o044 else None

    def _assign_shards(
        self, tensors: Mapping[str, Array]
    ) -> tuple[dict[str, dict[str, Any]], dict[int, dict[str, tuple[str, Box]]]]:
        described: dict[str, dict[str, Any]] = {}
        by_rank: dict[int, dict[str, tuple[str, Box]]] = {}
        for name, held in self._held.items():
            x = tensors[name]
            holders = held if _covers(x, list(held)) else {full_box(x.shape): 0}
            for box, rank in holders.items():
                if volume(box):
                    shards = by_rank.setdefault(rank, {})
                    shards[f"{name}:{len(shards)}"] = name, box
            names = list(self._tied.get(name, (name,)))
            described[name] = {"names": names, "shape": x.shape, "dtype": dtype_of(x), "pieces": []}
        return described, by_rank


def _updates(program: Program) -> list[Output]:
    return [output for output in program.outputs if output.update]


def _has_room(type_: TensorType, entry: Mapping[str, Any]) -> bool:
    wider = dtypes.promote(type_.dtype, dtypes.parse(entry["dtype"]))
    return list(type_.shape) == entry["shape"] and wider == type_.dtype


def _covers(x: Array, boxes: Sequence[Box]) -> bool:
    covered = np.zeros(x.shape, bool)
    for box in boxes:
        covered[box_slices(box)] = True
    return bool(covered.all())


@contextmanager
def _read_index(folder: str | Path) -> Iterator[Sequence[Mapping[str, Any]]]:
    """The entry of each tensor. A fault in what they say becomes an InputError."""
    file = path_inside(folder, INDEX)
    document = load_json(read_text(file), str(file), "copy the checkpoint again")
    try:
        if document["ircli"] > VERSION:
            message = f"this checkpoint has format version {document['ircli']}, and this ircli reads up to {VERSION}"
            raise InputError(message, Location(str(file)), "upgrade ircli")
        yield document["tensors"]
    except (ValueError, LookupError, TypeError, IllFormed) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"this checkpoint is damaged: {cause!s:.200}", Location(str(file)), "copy it again") from None


def load_checkpoint(folder: str | Path) -> dict[str, Array]:
    """The global tensors, under each of their names. They fit any mesh."""
    with _read_index(folder) as entries:
        names = {shard["file"] for entry in entries for shard in entry["pieces"]}
        files = {name: _shards_in(folder, name) for name in sorted(names)}
        joined = [(entry["names"], _join_shards(entry, files)) for entry in entries]
        tensors = {name: x for names, x in joined for name in names}
        if len(tensors) != sum(len(names) for names, _ in joined):
            raise ValueError("it holds two tensors of one name")
        return tensors


def _shards_in(folder: str | Path, name: str) -> Mapping[str, Array]:
    if not (match := _SHARD_FILE.fullmatch(name)):
        raise ValueError(f"{name!r} is no file of shards")
    path = path_inside(folder, name)
    with os_errors("read", path):
        if _digest(path.read_bytes()) != match[1]:
            raise ValueError(f"{name} is not as it was written")
    return load_tensors([path])


def _join_shards(entry: Mapping[str, Any], files: Mapping[str, Mapping[str, Array]]) -> Array:
    names = entry["names"]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{names!r} is no list of names")
    boxes = [tuple((start, stop) for start, stop in shard["box"]) for shard in entry["pieces"]]
    parts = [files[shard["file"]][shard["key"]] for shard in entry["pieces"]]
    if TensorType(tuple(entry["shape"])).size > sum(part.size for part in parts):
        raise ValueError(f"the shards of {names} leave a hole")
    x = np.zeros(entry["shape"], numpy_dtype(dtypes.parse(entry["dtype"])))
    for box, shard, part in zip(boxes, entry["pieces"], parts):
        if not fits(box, x.shape) or (extent(box), x.dtype) != (part.shape, part.dtype):
            raise ValueError(f"the shard {shard['key']!r} does not fit its box")
        x[box_slices(box)] = part
    if not _covers(x, boxes):
        raise ValueError(f"the shards of {names} leave a hole")
    return x
