import gzip
import os
import time

import numpy as np
import pytest

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.formats.tensors import load_tensors, save_tensors, tensor_shapes
from ircli.ir import dtypes
from ircli.support.errors import InputError
from ircli.support.files import read_text, write_files


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("prog.yml", b"", r"no such file\n.*did you mean .*prog\.yaml"),
        (".", b"", "it is a folder"),
        ("prog.yaml", b"a\nb\xe9", r"prog\.yaml:2: this is not UTF-8"),
        ("prog.yaml", gzip.compress(b"text" * 100, mtime=0)[:-9], "gzip data is damaged"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / "prog.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / name)


@pytest.mark.parametrize("bad", ["folder", "old/inside"])
def test_a_failed_write_changes_nothing(tmp_path, bad):
    (tmp_path / "old").write_text("before")
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="cannot write"):
        write_files({tmp_path / "old": "after", tmp_path / "new/deep/file": "after", tmp_path / bad: "after"})
    assert sorted(os.listdir(tmp_path)) == ["folder", "old"]
    assert (tmp_path / "old").read_text() == "before"


def test_writing_keeps_links_and_modes_and_compresses_by_name(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    write_files({tmp_path / "link": "é\n", tmp_path / "new/a.ir.gz": b"packed"})
    assert ((tmp_path / "real").read_bytes(), (tmp_path / "real").stat().st_mode & 0o777) == ("é\n".encode(), 0o600)
    assert gzip.decompress((tmp_path / "new/a.ir.gz").read_bytes()) == b"packed"


def test_standard_output_is_written_in_place(capfd):
    print("before")
    write_files({"/dev/stdout": "after\n"})
    assert capfd.readouterr().out == "before\nafter\n"


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ""])
def test_tensors_round_trip_with_the_same_bytes(tmp_path, monkeypatch, suffix):
    tensors = {name: np.arange(6).reshape(2, 3).astype(numpy_dtype(name)).T for name in dtypes.LONG_NAMES}
    tensors |= {"file": np.array(2.5), "a/b c.npy": np.zeros((0, 2), "f4")}
    first, second = tmp_path / f"first{suffix}", tmp_path / f"second{suffix}"
    save_tensors(first, tensors)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    save_tensors(second, tensors)
    assert first.read_bytes() == second.read_bytes()
    assert tensor_shapes([first]) == {name: array.shape for name, array in tensors.items()}
    for name, array in load_tensors([first]).items():
        wanted = tensors[name].astype("f4") if name == "bf16" and suffix != ".safetensors" else tensors[name]
        np.testing.assert_array_equal(array, wanted, strict=True)


def test_later_files_win_and_only_what_is_used_is_read(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=[1], y=np.array([2], ">i4"), pickled=np.array([{}]))
    save_tensors(tmp_path / "b.safetensors", {"x": np.array([3])})
    tensors = load_tensors([tmp_path / "a.npz", tmp_path / "b.safetensors"])
    assert (tensors["x"].tolist(), tensors["y"].tolist(), tensors["y"].dtype) == ([3], [2], np.dtype("i4"))
    assert "pickled" in tensors
    with pytest.raises(InputError, match="cannot read 'pickled'"):
        tensors["pickled"]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_tensor_file_that_is_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    save_tensors(path, {"x": np.ones(8)})
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError) as caught:
            dict(load_tensors([path]))
        assert caught.value.location.file == str(path)
