"""Files as people really save them give what the clean ones give."""

import codecs
import gzip
import json
import shutil
from pathlib import Path

import pytest
from helpers import SAMPLES

DUMPS = ["paddle_mlp.pir", "jax_mlp.mlir", "transformer.ir"]
LOCATED_MLIR = """#loc1 = loc("x")
module @jit_f {
  func.func public @main(%arg0: tensor<4xf32> loc("x")) -> (tensor<4xf32>) {
    %0 = stablehlo.tanh %arg0 : tensor<4xf32> loc(#loc2)
    return %0 : tensor<4xf32> loc(#loc)
  } loc(#loc)
} loc(#loc)
#loc = loc(unknown)
#loc2 = loc("model.py":7:2)
"""

ENCODINGS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "code page in a comment": lambda text: f"# café\n{text}".encode("cp1252"),
    "mark, and code page in a comment": lambda text: codecs.BOM_UTF8 + f"# café\n{text}".encode("cp1252"),
    "fence": lambda text: f"```text\n{text}```\n".encode(),
    "no-break spaces": lambda text: text.replace("\n  ", "\n\xa0\xa0").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}
PREFIXES = {
    "none": lambda n: "",
    "torchrun": lambda n: "[rank0]: ",
    "glog": lambda n: f"I1225 10:00:{n:02}.{n * 7919}  4242 pir_pass.cc:{90 + n}] ",
    "actions": lambda n: f"2026-12-25T10:00:{n:02}.1234567Z ",
    "cat -n": lambda n: f"{n:6}\t",
    "docker build": lambda n: f"#12 {n / 3:.3f} ",
    "colours": lambda n: "\x1b[36mtrainer-1  |\x1b[0m ",
}


def logged(dump, prefix, first=""):
    lines = ["starting {job}", "config: {", "  lr = 3", "}", *(first + dump).splitlines(), "step 1 loss 0.3", "}"]
    return "".join(f"{prefix(number)}{line}\n" for number, line in enumerate(lines))


def uncommented(name):
    return "".join(line for line in (SAMPLES / name).read_text().splitlines(True) if not line.startswith("#"))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("sample", ["prog.yaml", *DUMPS])
def test_programs(cli, sample, encoding):
    if "code page" in encoding and sample.endswith(".mlir"):
        Path(sample).write_bytes(ENCODINGS[encoding]((SAMPLES / sample).read_text() + "done\n"))  # as a log
    else:
        Path(sample).write_bytes(ENCODINGS[encoding]((SAMPLES / sample).read_text()))
    cli("diff", sample, SAMPLES / sample)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_plans(cli, encoding):
    Path("plan.yaml").write_bytes(ENCODINGS[encoding]((SAMPLES / "train.yaml").read_text()))
    clean = cli("opt", SAMPLES / "prog.yaml", "--plan", SAMPLES / "train.yaml").out
    assert cli("opt", SAMPLES / "prog.yaml", "--plan", "plan.yaml").out == clean


def test_a_paddle_export_and_rank_dumps_from_powershell(cli):
    fixtures = SAMPLES.parent / "tests" / "formats" / "paddle" / "fixtures"
    for clean in (next(fixtures.rglob("model.json")), next(fixtures.rglob("groups.json")).parent):
        copy = Path(clean.name)
        shutil.copytree(clean, copy) if clean.is_dir() else shutil.copy(clean, copy)
        for file in copy.iterdir() if clean.is_dir() else [copy]:
            data = file.read_bytes()
            file.write_bytes(
                ENCODINGS["powershell"]((gzip.decompress(data) if file.suffix == ".gz" else data).decode())
            )
        assert cli("inspect", copy, "--json").out == cli("inspect", clean, "--json").out


@pytest.mark.parametrize("first", ["", "INFO:root:the program is "])
@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("sample", DUMPS)
def test_a_dump_in_a_log(cli, sample, prefix, first):
    log = logged(uncommented(sample), PREFIXES[prefix], first)
    Path(sample).write_bytes(b"\xdb\xdb 40%\n" + log.encode())
    cli("diff", sample, SAMPLES / sample)


def test_locations_beside_a_module_are_found_in_a_log(cli):
    assert "from model.py:7" in cli("opt", "-", stdin=logged(LOCATED_MLIR, PREFIXES["glog"], "dump: ")).out


def test_a_stream_of_ranks_in_a_log(cli):
    stream = cli("partition", SAMPLES / "prog.yaml", "--all-ranks").out
    cli("verify", SAMPLES / "prog.yaml", "-", stdin=logged(stream, PREFIXES["actions"]))


def test_errors_name_the_line_of_the_log(cli):
    log = logged(uncommented("jax_mlp.mlir").replace("call @relu(%0)", "call @relu(%9)"), PREFIXES["glog"])
    assert "<stdin>:9:" in cli("opt", "-", stdin=log, exits=2).err


@pytest.mark.parametrize("sample", DUMPS)
def test_no_line_within_a_dump_is_dropped(cli, sample):
    lines = logged(uncommented(sample), PREFIXES["torchrun"]).splitlines(True)
    for intruder in ("[rank1]: " + lines[8][9:], "[rank0]: }\n"):
        cli("opt", "-", stdin="".join([*lines[:9], intruder, *lines[9:]]), exits=2)
    cli("opt", "-", stdin="".join(lines[:9]), exits=2)


def test_a_log_with_different_dumps_is_ambiguous(cli):
    dump = uncommented("jax_mlp.mlir")
    twice = logged(dump, PREFIXES["glog"]) * 2
    assert json.loads(cli("inspect", "-", "--json", stdin=twice).out)["world"] == 8
    error = cli("opt", "-", stdin=twice.replace("maximum", "minimum", 1), exits=2).err
    assert "2 different programs, which start on lines 5, 27" in error


def test_a_comment_is_no_log_and_text_after_a_written_program_is_refused(cli):
    commented = "".join(f"# {line}" for line in uncommented("jax_mlp.mlir").splitlines(True))
    cli("diff", "-", SAMPLES / "prog.yaml", stdin=commented + (SAMPLES / "prog.yaml").read_text())
    cli("opt", "-", stdin=uncommented("transformer.ir") + "plan stages = {axis: tp}\n", exits=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\ninputs: {é: {shape: []}}\n".encode("cp1252"), "bad:2: this is not UTF-8 text: it has the byte 0xe9"),
        (b"\x7fELF\2\1\1\0\0", "bad:1: this is not UTF-8 text: it has the byte 0x00"),
        (b"\0\0\0\0\7\1\1\1", "bad:1: this is a binary file"),
        (
            "name: a\nops: []\n".encode("utf-16")[:-1],
            "bad:2: this is a binary file, or text that is damaged",
        ),
        (b"", "bad: there is no program here"),
    ],
)
def test_bytes_that_would_be_a_guess(cli, content, message):
    Path("bad").write_bytes(content)
    assert message in cli("opt", "bad", exits=2).err


def test_an_output_may_replace_a_binary_file(cli):
    Path("out").write_bytes(b"\0\0\0\0\7\1\1\1")
    cli("opt", SAMPLES / "prog.yaml", "-o", "out")
    cli("diff", "out", SAMPLES / "prog.yaml")


@pytest.mark.parametrize("form", ["text", "yaml"])
def test_paths_with_spaces_and_other_letters(cli, form):
    folder = Path("Mes modèles #1 [新]")
    folder.mkdir()
    prog = shutil.copy(SAMPLES / "prog.yaml", folder / "prög: 'a'.yaml")
    cli("partition", prog, "--all-ranks", "-o", folder / "die Ränge", "--format", form)
    cli("verify", prog, folder / "die Ränge")
    cli("run", folder / "die Ränge", "--seed", 0, "-o", folder / "出 力.npz")
    assert str(prog) in cli("opt", next((folder / "die Ränge").glob("rank0.*"))).out
