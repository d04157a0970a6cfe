"""Rank programs as real processes on gloo. Launches are expensive, so each serves many checks."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES
from spelling import alike, ranks

import ircli
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.formats.tensors import load_tensors
from ircli.ir import REDUCTIONS, REGISTRY, OpDef, dtypes
from ircli.ir.attrs import RANKS
from ircli.ops.collectives import communication
from ircli.runtime import kernel
from ircli.support.errors import CheckFailed, InputError, IrcliWarning

pytest.importorskip("torch")

GROUP = [2, 0, 3]  # out of order, and without rank 1
SIZES = [4, 0, 2]
LATER = "use_calc_stream=false"


def calls(dtype):
    """Each collective as a member writes it. `x` is [6, 3], `t` a transposed slice, and `u` the member's shard."""
    reductions = REDUCTIONS if dtypes.is_float(dtype) else ["max", "min"] + ["sum", "prod"] * (dtype != "bool")
    for reduce in reductions:
        yield 1, f"all_reduce(t, reduce={reduce}"
        yield 1, f"reduce_scatter(x, reduce={reduce}, sizes={SIZES}"
        yield 1, f"reduce(x, root=3, reduce={reduce}"
    yield 4, "all_reduce(x, one, none, flag, reduce=max"
    yield 2, "reduce_scatter(x, none, axis=1, reduce=min"
    yield 1, "reduce_scatter(none, reduce=max"
    yield 2, "all_gather(t, x, axis=1"
    yield 1, "all_gather(none"
    yield 1, f"all_gather(u, sizes={SIZES}"
    yield 1, f"gather(u, root=0, sizes={SIZES}"
    yield 1, "gather(t, root=3, axis=1"
    yield 1, f"scatter(x, root=3, sizes={SIZES}"
    yield 1, "scatter(x, root=2, axis=1"
    yield 1, "all_to_all(x, split_axis=1, concat_axis=0"
    yield 1, "all_to_all(none, split_axis=1, concat_axis=0"
    yield from ((1, f"broadcast({name}, root=0") for name in ("t", "one", "none"))
    yield 1, "global_scatter(x, sent, expected, capacity=9"
    yield 1, "global_gather(x, expected, sent, capacity=9"


def member(dtype, rank):
    place = GROUP.index(rank)
    after, before = GROUP[(place + 1) % 3], GROUP[place - 1]
    lines = [
        f"input x{rank} : {dtype}[6, 3]; x = identity(x{rank}); cut = slice(x, axis=1, stop=2); t = transpose(cut)",
        f"u = slice(x, stop={SIZES[place]}); none = slice(x, stop=0); one = max(x); flag = greater(x, 1)",
        f"sent = constant(values={[[1, 0, 0, 2, 3, 0], [0] * 6, [2, 1, 1, 0, 0, 1]][place]}, shape=[6], dtype=i64)",
        f"expected = all_to_all(sent, group={GROUP})",
    ]
    names = []
    for number, (count, call) in enumerate(calls(dtype)):
        names += (results := [f"y{number}_{index}_{rank}" for index in range(count)])
        lines.append(f"{', '.join(results)} = {call}, group={GROUP}{f', {LATER}' * (number % 2)})")
    boxes = [[[0, 2], [0, 3]], [[2, 2], [0, 3]], [[2, 5], [0, 3]]]
    sends = ", ".join(f"{{peer: {peer}, box: {box}}}" for peer, box in zip((after, before, rank), boxes))
    recvs = ", ".join(f"{{peer: {peer}, box: {box}}}" for peer, box in zip((before, after, rank), boxes))
    ring = [
        f"r{rank} = recv(peer={before}, comm=4) : {dtype}[2, 6]; s{rank} = recv(peer={before}, comm=4) : {dtype}[]",
        f"send(t, peer={after}, comm=4, {LATER}); send(one, peer={after}, comm=4, {LATER})",
    ]
    lines += [
        f"e{rank} = exchange(x, sends=[{sends}], recvs=[{recvs}]) : {dtype}[5, 3]",
        *(ring if place else reversed(ring)),  # one member sends first
        f"n = cast(flag, dtype=i32); b{rank} = barrier(n, group={GROUP}); barrier(group={GROUP}); wait()",
    ]
    return "; ".join(lines + [f"output {name}" for name in (*names, *(f"{stem}{rank}" for stem in "ersb"))])


@pytest.mark.parametrize("dtype", dtypes.LONG_NAMES)
def test_each_collective_gives_what_the_simulator_does(dtype):
    programs = alike(4, lambda rank: member(dtype, rank) if rank in GROUP else "")
    rng = np.random.default_rng(0)
    # Quarters keep sums and products exact in any order. Whole numbers are large enough to wrap round.
    draw = (
        (lambda: rng.integers(-8, 9, (6, 3)) / 4) if dtypes.is_float(dtype) else lambda: rng.integers(-99, 99, (6, 3))
    )
    inputs = {f"x{rank}": (draw() > 0 if dtype == "bool" else draw()).astype(numpy_dtype(dtype)) for rank in GROUP}
    if dtypes.is_float(dtype):
        inputs["x3"][0, 0], inputs["x2"][4, 1], inputs["x0"][1, 1] = np.nan, -np.nan, -np.inf
    expected, got = ircli.run(programs, inputs), ircli.run(programs, inputs, backend="torch", fallback=False)
    assert got.keys() == expected.keys()
    for name, x in expected.items():
        assert got[name].dtype == x.dtype
        np.testing.assert_array_equal(got[name].astype(float), x.astype(float), err_msg=name, strict=True)


def test_what_a_stated_backend_allows_gives_what_the_simulator_does():
    def body(rank):
        peer, pair, shape = f"peer={1 - rank}", "group=[0, 1]", ["2, 6", "4, 3"][rank]
        gloo, nccl = "backend=gloo", "backend=nccl"
        crossed = [
            f"a{rank} = all_reduce(x, {pair}, {gloo}, {LATER})",
            f"b{rank} = all_reduce(n, {pair}, reduce=min, {nccl}, {LATER})",
            f"c{rank} = all_gather(x, {pair}, comm=1, {gloo}, {LATER})",
        ]
        same_comm = [f"send(x, {peer}, {gloo}, {LATER}); send(n, {peer}, {nccl})", ""][rank]
        received = ["", f"j1 = recv({peer}, {nccl}) : f32[12]; k1 = recv({peer}, {gloo}) : f32[12]; output j1, k1"]
        lines = [
            f"input x{rank} : f32[{shape}]; x = identity(x{rank}); n = negative(x); none = slice(x, stop=0)",
            f"connect({pair}, comm=1, {gloo}); monitored_barrier({pair}, {gloo})",
            *(crossed[::-1] if rank else crossed),
            f"d{rank} = reduce_scatter(x, {pair}, {nccl}); e{rank} = all_to_all(x, {pair}, {nccl})",
            f"send(x, {peer}, {gloo}, {LATER}); send(none, {peer}, {gloo}, {LATER})",
            f"f{rank} = recv({peer}, {gloo}) : f32[3, 5]; g{rank} = recv({peer}, {gloo}) : f32[2]",
            f"h{rank} = recv(peer={rank}, {gloo}, {LATER}) : f32[13]; send(n, peer={rank}, {gloo})",
            "counts = constant(values=[1, 1], shape=[2], dtype=i64); rows = reshape(x, shape=[2, 6])",
            f"i{rank} = global_scatter(rows, counts, counts, {pair}, capacity=2{f', {LATER}' * rank})",
            same_comm + received[rank],
            "wait()",
        ]
        return "; ".join(filter(None, lines + [f"output {name}{rank}" for name in "abcdefghi"]))

    programs, inputs = alike(2, body), {"x0": np.arange(12.0).reshape(2, 6), "x1": np.arange(20.0, 32).reshape(4, 3)}
    got = ircli.run(programs, inputs, backend="torch", fallback=False, timeout=60)
    np.testing.assert_equal(got, ircli.run(programs, inputs))
    assert (got["j1"][1], got["k1"][1], got["f0"][2].tolist()) == (-1, 1, [30, 31, 0, 0, 0])


def test_a_misuse_never_reaches_the_library():
    with pytest.raises(CheckFailed, match="rule G3"):
        ircli.run(ranks(*['misuse(rule="G3", how="it waits twice")'] * 2), {}, backend="torch")


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_an_overlapped_training_step_on_eight_processes():
    whole = ircli.load(SAMPLES / "prog.yaml", plan=SAMPLES / "train.yaml")
    inputs = ircli.runtime.random_inputs(whole)
    programs = [ircli.optimize(program, ["overlap-comm"]) for program in ircli.partition(whole)]
    assert_close(ircli.run(programs, inputs, backend="torch", fallback=False), ircli.run(whole, inputs))


@pytest.fixture
def custom():
    """Declares ops for one test."""
    before = set(REGISTRY)
    yield
    for name in set(REGISTRY) - before:
        del REGISTRY[name]


def test_numpy_stands_in_for_an_op_and_for_a_collective(custom):
    OpDef("doubled", "x", "").types(lambda x: x)
    communication("pass_on", "x", "", group=RANKS).types(lambda x, **attrs: x)
    kernel("doubled")(lambda x: np.add(x, x))
    kernel("pass_on")(lambda members, **attrs: [members[-1], *members[:-1]])
    programs = alike(
        3, lambda r: f"x = full(shape=[], value={r}); d = doubled(x); y{r} = pass_on(d, group=[1, 0, 2]); output y{r}"
    )
    with pytest.warns(IrcliWarning, match="no kernel for doubled on f32, pass_on on f32"):
        assert ircli.run(programs, {}, backend="torch") == {"y0": 2, "y1": 4, "y2": 0}


SUM = "y = all_reduce(x, group=[0, 1]); output y"
X = "x = full(shape=[2], value=1); "


@pytest.mark.parametrize(
    ("action", "told"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"rank 1 died in mishap \(rank1.ir:3\): Killed"),
        (lambda: os._exit(7), r"rank 1 died in mishap \(rank1.ir:3\): exit code 7"),
        (lambda: 1 / 0, r"rank 1 died in mishap \(rank1.ir:3\): ZeroDivisionError"),
        (lambda: time.sleep(60), r"after 2 s:\n  rank 1 is in mishap \(rank1.ir:3\)\n  rank 0 is in all_reduce"),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_its_number_and_op(custom, action, told):
    OpDef("mishap", "x", "").types(lambda x: x)
    kernel("mishap", "torch")(lambda x: action())
    with pytest.raises(CheckFailed, match=told):
        ircli.run(
            ranks(X + SUM, X + "z = mishap(x); " + SUM), {}, backend="torch", timeout=2 if "after" in told else 60
        )
    assert not children_of(os.getpid())


def test_bad_input_on_one_rank_is_bad_input():
    lookup = "i = full(shape=[], value=5, dtype=i64); z = embedding(x, i); "
    with pytest.raises(InputError, match=r"rank1.ir:4: on rank 1, index 5 is outside"):
        ircli.run(ranks(X + SUM, X + lookup + SUM), {}, backend="torch")


def test_ops_that_do_not_match_never_reach_the_library():
    with pytest.raises(CheckFailed, match="differ in reduce"):
        ircli.run(ranks(X + SUM, X + SUM.replace("])", "], reduce=max)")), {}, backend="torch")


@pytest.mark.parametrize("expected", [0, 2])
def test_counts_that_disagree_are_an_error(expected):
    body = (
        "sent = constant(values=[1, 1], shape=[2], dtype=i64); told = constant(values=[{}, 1], shape=[2], dtype=i64); "
    )
    body = X + body + "y = global_scatter(x, sent, told, group=[0, 1], capacity=4)"
    with pytest.raises(InputError, match=rf"rank 1 expects \[{expected}\] rows from rank 0, which sends \[1\]"):
        ircli.run(ranks(body.format(1), body.format(expected)), {}, backend="torch", timeout=20)


def children_of(pid):
    files = list(Path(f"/proc/{pid}/task").glob("*/children"))
    if not files:
        pytest.skip("this system does not list a process's children")
    return [int(child) for file in files for child in file.read_text().split()]


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


STALL = """
import time
from pathlib import Path
from ircli.ir import OpDef
from ircli.runtime import kernel
OpDef("stall", "x", "").types(lambda x: x)
kernel("stall", "torch")(lambda x: Path("stalled").touch() or time.sleep(300))
"""


@pytest.mark.parametrize(("send", "sent", "code"), [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)])
def test_no_process_is_left_behind(tmp_path, send, sent, code):
    (tmp_path / "stall.py").write_text(STALL)
    (tmp_path / "ranks").mkdir()
    for rank, body in enumerate([X + SUM, X + "z = stall(x); " + SUM]):
        text = f"program p rank({rank}) world(2) {{; {body}; }}".replace(";", "\n")
        (tmp_path / "ranks" / f"rank{rank}.ir").write_text(text)
    command = [sys.executable, "-m", "ircli", "run", "ranks", "--backend", "torch", "--load", "stall.py"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            eventually(lambda: (tmp_path / "stalled").exists() or job.poll() is not None)
            workers = children_of(job.pid)
            send(job.pid, sent)
            assert (len(workers), job.wait(60)) == (2, code)
        finally:
            job.kill()
        eventually(lambda: not any(map(is_running, workers)))
        assert b"Traceback" not in job.stderr.read()


def test_two_launchers_as_two_nodes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    whole = ircli.load(SAMPLES / "experts" / "whole.ir")
    inputs = ircli.runtime.random_inputs(whole)
    np.savez(tmp_path / "in.npz", **inputs)
    launch = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    run = ["-m", "ircli", "run", SAMPLES / "experts" / "ranks", "--backend", "torch", "--inputs", "in.npz", "-q"]
    nodes = [
        subprocess.Popen(
            [sys.executable, *launch.split(), "--node-rank", str(node), *run, "--timeout", "120", "-o", f"{node}.npz"],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_close(dict(load_tensors([tmp_path / "0.npz"])), ircli.run(whole, inputs))
    assert not (tmp_path / "1.npz").exists()
