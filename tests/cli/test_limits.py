"""Input past a limit is refused under a cap on memory."""

import gzip
import re
import subprocess

import pytest
from helpers import ENVIRONMENT, SAMPLES

from ircli.support import limits

HUGE = "program p mesh(dp=2) {\n  input x : f32[4@dp]\n  y = broadcast_to(x, shape=[1000000000, 4])\n  z = exp(y)\n"
HUGE += "  s = sum(z)\n  output s\n}\n"
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def sparse(path):
    with path.open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)


@pytest.mark.parametrize(
    ("content", "command", "message"),
    [
        (sparse, "opt bad", "bad: this holds more than the limit of 512.0 MiB"),
        (gzip.compress(b" " * (1 << 20)) * 4000, "opt bad", "bad: this holds more than the limit"),
        (b"", "opt - < /dev/zero", "<stdin>: this holds more than the limit"),
        (b"ops: " + b"[" * 300, "opt bad", "nested more than 200 deep"),
        (LAUGHS.encode(), "opt bad", "aliases repeat too much"),
        (b"mesh: {a: 100000, b: 100000}\nops: []\noutputs: []", "opt bad", "beyond the limit of 1048576"),
        (HUGE.encode(), "run bad --seed 0", "would take about"),
        (HUGE.encode(), "partition bad --all-ranks -q | ircli run - --seed 0", "would take about"),
        (b"import torch", "capture --world 1000 -o ranks bad", "beyond the limit of 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(tmp_path, content, command, message):
    content(tmp_path / "bad") if callable(content) else (tmp_path / "bad").write_bytes(content)
    script = f"ulimit -v 2000000; OPENBLAS_NUM_THREADS=1; export OPENBLAS_NUM_THREADS; ircli {command}"
    done = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 2 and message in done.stderr


def test_the_manual_states_every_limit():
    page = (SAMPLES.parent / "docs" / "limits.md").read_text()
    stated = {int(figure.replace(",", "")) for figure in re.findall(r"\d[\d,]*", page)}
    values = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert [name for name, value in values.items() if not {value, value >> 20} & stated - {0}] == []
