"""What the torch backend would ask of NCCL. A mock notes the calls, and moves no data."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from spelling import ranks

from ircli.runtime.backends import find_backend
from ircli.runtime.jobs import make_job

torch = pytest.importorskip("torch")
dist = torch.distributed

from ircli.runtime.torch_backend import device  # noqa: E402
from ircli.runtime.torch_backend.groups import needs_gloo  # noqa: E402
from ircli.runtime.torch_backend.rank import Rank  # noqa: E402

X, LATER = "x = full(shape=[2], value=1); ", "use_calc_stream=false"
OVERLAPPED = f"s = all_reduce(x, group=[0, 1], {LATER}); t = all_reduce(x, group=[0, 1], comm=1, {LATER}); wait(); "
PROGRAMS = ranks(
    X + OVERLAPPED + "y = exchange(x, sends=[[1, [[0, 2]]]], recvs=[[2, [[0, 2]]]]) : f32[2]",
    X + OVERLAPPED + f"y = recv(peer=0) : f32[2]; send(y, peer=2, comm=5, {LATER})",
    X + "y = recv(peer=1, comm=5) : f32[2]; send(y, peer=0)",
)


def trace(monkeypatch, rank):
    """A rank's calls before its first op, and from there on. A group is known by its number."""
    calls = []

    def new_group(members, timeout, backend):
        calls.append(("new_group", backend, *members))
        return sum(call[0] == "new_group" for call in calls)

    def post(*call):
        calls.append(call)
        return SimpleNamespace(wait=lambda: calls.append(("wait",)))

    def link(function, tensor, peer, group, tag=0):
        return (group, rank, peer) if function is dist.isend else (group, peer, rank)

    monkeypatch.setattr(dist, "get_rank", lambda: rank)
    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(dist, "all_reduce", lambda x, group, **options: post("all_reduce", group))
    monkeypatch.setattr(dist, "P2POp", link)
    monkeypatch.setattr(dist, "batch_isend_irecv", lambda links: [post("batch", *links)])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append(("synchronize",)))
    running = Rank(make_job(PROGRAMS, {}), find_backend("torch"), "nccl", torch.device("cpu"), timedelta(seconds=1))
    start = len(calls)
    running.run(lambda op: calls.append(("reach",)))
    return calls[:start], calls[start:]


def only(name, calls):
    return [call[1:] for call in calls if call[0] == name]


@pytest.mark.parametrize(
    ("rank", "groups", "batches"),
    [
        (0, [1, 2, 3, 4], [((3, 0, 1), (3, 2, 0))]),
        (1, [1, 2, 3, 4], [((3, 0, 1),), ((4, 1, 2),)]),
        (2, [3, 4], [((3, 2, 0),), ((4, 1, 2),)]),
    ],
)
def test_no_op_is_the_first_use_of_a_communicator_or_a_link(monkeypatch, rank, groups, batches):
    before, during = trace(monkeypatch, rank)
    assert only("new_group", before) == [("nccl", 0, 1)] * 2 + [("nccl", 0, 1, 2)] * 2
    assert only("all_reduce", before) == [(group,) for group in groups]
    assert only("batch", before) == batches
    assert {link for batch in only("batch", during) for link in batch} == {link for each in batches for link in each}


def test_each_op_has_finished_before_the_next_is_reached(monkeypatch):
    names = [call[0] for call in trace(monkeypatch, 1)[1]]
    posted = [names[at + 1 : at + 4] for at, name in enumerate(names) if name in ("all_reduce", "batch")]
    assert posted == [["wait", "synchronize", "reach"]] * 4


@pytest.mark.parametrize(
    ("processes", "library"),
    [
        ([(0, "ab"), (1, "ab")], "nccl"),
        ([(0, "a"), (0, "b")], "nccl"),  # torchrun --virtual-local-rank
        ([(0, "a"), (1, "b")], "nccl"),  # a scheduler shows each process its own
        ([(0, "a"), (1, "a")], "gloo"),
        ([(0, "ab"), (1, "ab"), (2, "ab")], "gloo"),
        ([(0, "a"), (0, "")], "gloo"),
    ],
)
def test_nccl_needs_a_gpu_for_each_process(monkeypatch, processes, library):
    """A process has its LOCAL_RANK, and a letter for each GPU that it sees."""
    sent = {}

    def choose(rank):
        local_rank, visible = processes[rank]

        def gather(gathered, own):
            sent[rank] = own
            gathered[:] = sent.values()

        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=visible[gpu]))
        monkeypatch.setattr(dist, "all_gather_object", gather)
        return device.choose_library(device.find_launched_gpu(rank))

    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: len(processes))
    assert [choose(rank) for rank in range(len(processes))][-1] == library  # the last has heard all


def test_one_op_that_states_gloo_keeps_the_job_off_nccl():
    assert needs_gloo(ranks("barrier(group=[0], backend=nccl)", "barrier(group=[1], backend=gloo); wait()"))
    assert not needs_gloo(PROGRAMS)
