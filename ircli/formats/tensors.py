"""Files of named tensors: `.npz`, `.safetensors`, `.pt2` and `.pdiparams`. Importing this module imports numpy."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import Shape, dtypes
from ircli.support.archives import ZIP_FAULTS, open_archive, require_memory
from ircli.support.errors import InputError, Location
from ircli.support.files import os_errors, read_bytes, write_files

Array = NDArray[Any]

_NPZ_FAULTS = (*ZIP_FAULTS, TokenError, SyntaxError, TypeError, MemoryError)  # numpy's header parser adds these
_SAFETENSORS = b"\0\0\0\0{"  # the high half of the header's length, and the header's first byte


class _Stored(NamedTuple):
    """A tensor that is still in its file."""

    shape: Callable[[], Shape]
    read: Callable[[], Array]


class _LazyTensors(Mapping[str, Array]):
    def __init__(self, stored: Mapping[str, _Stored]) -> None:
        self._stored = stored
        self._read: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._read:
            self._read[name] = self._stored[name].read()
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def load_tensors(paths: Iterable[str | Path]) -> Mapping[str, Array]:
    """The tensors of all files by name, each read when first asked for. Later files win."""
    return _LazyTensors(_index_files(paths))


def tensor_shapes(paths: Iterable[str | Path]) -> dict[str, Shape]:
    """The shapes of what `load_tensors` gives, from the files' headers."""
    return {name: stored.shape() for name, stored in _index_files(paths).items()}


def _index_files(paths: Iterable[str | Path]) -> dict[str, _Stored]:
    index: dict[str, _Stored] = {}
    for path in map(Path, paths):
        with os_errors("read", path), path.open("rb") as file:
            head = file.read(9)
        unpacked = read_bytes(path) if head.startswith(b"\x1f\x8b\x08") and head[4:] != _SAFETENSORS else None
        head = head if unpacked is None else unpacked[:9]
        if head[4:] == _SAFETENSORS:
            index |= _index_safetensors(path, unpacked)
        elif head.startswith(b"PK"):
            index |= _index_npz(path, unpacked)
        elif head.startswith(b"\0\0\0\0"):
            index |= _index_pdiparams(path, unpacked)
        else:
            hint = "save tensors by name, for example with numpy.savez(file, x=x)"
            raise InputError("this is no .npz, .safetensors, .pt2 or .pdiparams file", Location(str(path)), hint)
    return index


@contextmanager
def _reading(path: Path, what: str, *faults: type[Exception]) -> Iterator[None]:
    with os_errors("read", path):
        try:
            yield
        except faults as error:
            hint = "the file must be complete, and hold plain arrays of numbers"
            raise InputError(f"cannot read {what}: {error!s:.200}", Location(str(path)), hint) from None


def _index_npz(path: Path, unpacked: bytes | None) -> dict[str, _Stored]:
    with _reading(path, "the archive", *_NPZ_FAULTS):
        archive = open_archive(unpacked or path)  # it closes itself when the last tensor's reader is gone
    if any(member.endswith("/archive_format") for member in archive.namelist()):
        return _index_pt2(path, unpacked)

    def shape(name: str) -> Shape:
        with _reading(path, repr(name), *_NPZ_FAULTS), archive.open(name + ".npy") as file:
            header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            sizes, _, dtype = header(file)
            if dtype.hasobject:
                raise ValueError("it is pickled, and unpickling could run code")
            claimed, stored = prod(sizes) * dtype.itemsize, archive.getinfo(name + ".npy").file_size - file.tell()
            if claimed != stored or any(size < 0 for size in sizes):
                raise ValueError(f"its {stored} bytes are no {dtype} array of shape {list(sizes)}")
            return tuple(sizes)

    def read(name: str) -> Array:
        shape(name)
        require_memory(archive.getinfo(name + ".npy").file_size, repr(name), str(path))
        with _reading(path, repr(name), *_NPZ_FAULTS), archive.open(name + ".npy") as file:
            array: Array = npy.read_array(file, allow_pickle=False)
            if array.dtype == np.dtype("V2"):  # what numpy.savez makes of bfloat16
                return array.view(numpy_dtype("bf16"))
            if array.dtype.kind not in "biuf":
                raise ValueError(f"its dtype is {array.dtype}")
            return array.astype(array.dtype.newbyteorder("="), copy=False)

    names = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
    if archive.namelist() and not names:
        raise InputError("this zip archive holds no arrays", Location(str(path)), "write it with numpy.savez")
    return {name: _Stored(partial(shape, name), partial(read, name)) for name in names}


def _index_safetensors(path: Path, unpacked: bytes | None) -> dict[str, _Stored]:
    from safetensors import SafetensorError, safe_open

    with _reading(path, "the header", SafetensorError, MemoryError), _on_disk(path, unpacked) as stored:
        file: Any = safe_open(stored, framework="numpy")

    def shape(name: str) -> Shape:
        return tuple(file.get_slice(name).get_shape())

    def read(name: str) -> Array:
        dtype = file.get_slice(name).get_dtype()
        if dtype == "BF16":
            numpy_dtype("bf16")  # makes the dtype known to numpy
        size = prod(shape(name)) * dtypes.WIDTH.get(dtype.lower(), 1)
        require_memory(size, repr(name), str(path))
        with _reading(path, repr(name), SafetensorError, TypeError, AttributeError, ValueError, MemoryError):
            np.empty(size, np.uint8)  # the library panics if it cannot have the memory
            return np.asarray(file.get_tensor(name))

    names = file.keys()
    return {name: _Stored(partial(shape, name), partial(read, name)) for name in names}


@contextmanager
def _on_disk(path: Path, unpacked: bytes | None) -> Iterator[Path]:
    """For a library that maps its file into memory, and so needs the name only while it opens it."""
    if unpacked is None:
        yield path
        return
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "unpacked").write_bytes(unpacked)
        yield Path(folder, "unpacked")


def _index_pt2(path: Path, unpacked: bytes | None) -> dict[str, _Stored]:
    from ircli.formats.pytorch.archive import Archive
    from ircli.formats.pytorch.weights import read_weight

    archive = Archive(unpacked or path, str(path))
    with archive.reading():
        places = archive.tensors()
    read = cache(lambda place: read_weight(archive, place, numpy_dtype(place.dtype)))  # tied names share one array

    return {name: _Stored(partial(tuple, place.shape), partial(read, place)) for name, place in places.items()}


def _index_pdiparams(path: Path, unpacked: bytes | None) -> dict[str, _Stored]:
    from ircli.formats.paddle.params import read_params

    params = read_params(path, unpacked)
    return {name: _Stored(partial(tuple, array.shape), partial(np.asarray, array)) for name, array in params.items()}


def save_tensors(path: str | Path, tensors: Mapping[str, Array]) -> None:
    """Writes `.safetensors` if the name ends so, and `.npz` otherwise. Equal tensors give equal bytes."""
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    if str(path).lower().endswith(".safetensors"):
        from safetensors.numpy import save

        write_files({path: save(arrays)})
    else:
        write_files({path: _encode_npz(arrays)})


def _encode_npz(arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            # A fresh ZipInfo has a fixed date. The format has no bfloat16, and f32 holds it exactly.
            with archive.open(zipfile.ZipInfo(name + ".npy"), "w", force_zip64=True) as file:
                stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                npy.write_array(file, stored, allow_pickle=False)
    return buffer.getvalue()
