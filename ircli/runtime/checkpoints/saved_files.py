"""The files that a program loads and saves, all inside one folder that the user gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ircli.formats.tensors import load_tensors
from ircli.ir import Input, Output, Program
from ircli.ops.storage import stored_at
from ircli.runtime.arrays import Array
from ircli.support.errors import InputError, IrcliError, Location, suggest
from ircli.support.files import real_path, write_files


def path_inside(folder: str | Path, path: str) -> Path:
    """The file at a relative path. Links may not lead out of the folder either."""
    root = real_path(folder)
    if not real_path(root / path).is_relative_to(root):
        raise InputError(f"the path {path!r} leads out of {folder}", hint="remove the link, or give its folder")
    return Path(folder, path).absolute()


def safetensors_bytes(tensors: Mapping[str, Array]) -> bytes:
    from safetensors.numpy import save

    return save({name: np.asarray(x, order="C") for name, x in tensors.items()}, {"ircli": "1"})


class StoredFiles:
    """Raises InputError at once if a path cannot be used, so that no work is lost to it."""

    def __init__(self, programs: Sequence[Program], folder: str | Path | None) -> None:
        self._folder = folder
        self._loads = dict(self._locate([entry for program in programs for entry in program.inputs]))
        self._saves = dict(self._locate([output for program in programs for output in program.outputs]))
        if folder is not None and not self._loads and not self._saves:
            raise InputError("the program neither loads nor saves a file", hint="leave out --files")

    def only_read(self) -> set[Path]:
        loaded, saved = ({real_path(file) for file, _ in ports.values()} for ports in (self._loads, self._saves))
        return loaded - saved

    def _locate(self, ports: Sequence[Input | Output]) -> Iterator[tuple[str, tuple[Path, str]]]:
        for port in ports:
            try:
                if not (place := stored_at(port.name)):
                    continue
                if self._folder is None:
                    raise InputError(f"the program uses the file {place[0]}", hint="give its folder with --files DIR")
                yield port.name, (path_inside(self._folder, place[0]), place[1])
            except IrcliError as error:
                raise error.at(port.location) from None

    def load(self) -> dict[str, Array]:
        files = {file: load_tensors([file]) for file in dict.fromkeys(file for file, _ in self._loads.values())}
        for file, name in self._loads.values():
            if name not in files[file]:
                raise InputError(f"there is no tensor {name!r}", Location(str(file)), suggest(name, files[file]))
        return {port: files[file][name] for port, (file, name) in self._loads.items()}

    def save(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """Writes all files or none, and gives the results that belong in no file."""
        files: dict[Path, dict[str, Array]] = {}
        for port, (file, name) in self._saves.items():
            files.setdefault(file, {})[name] = results[port]
        write_files({file: safetensors_bytes(tensors) for file, tensors in files.items()}, durable=True)
        return {name: x for name, x in results.items() if name not in self._saves}
