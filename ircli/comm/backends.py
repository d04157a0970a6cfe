"""The rules of NCCL and gloo, each with its source, and what they mean for matching.

Gloo's were observed on real processes of PyTorch 2.13. NCCL's were read, in PyTorch 2.13 and NCCL 2.30, and not run.
"""

from typing import NamedTuple

from ircli.ir import Op


class Rule(NamedTuple):
    name: str
    text: str
    source: str

    def __str__(self) -> str:
        return f"rule {self.name}: {self.text}"


_PGN, _C10D, _RUN = "ProcessGroupNCCL.cpp", "distributed_c10d.py", "observed"

N1 = Rule(
    "N1",
    "an NCCL communicator runs all its calls in the order of issue: collectives and transfers, blocking or not",
    "NCCL's enqueue.cc, ncclLaunchPrepare",
)
N2 = Rule(
    "N2",
    "on NCCL a batch of transfers uses its group's communicator, and any other transfer one for its pair of ranks, "
    "unless `device_id` made the group eager",
    f"{_PGN}, pointToPoint",
)
N3 = Rule(
    "N3",
    "without `device_id`, a group's first NCCL call creates its communicator, and blocks until all members make one",
    f"{_PGN}, initNCCLComm",
)
N5 = Rule(
    "N5",
    "ranks must issue their calls on different NCCL communicators in one common order",
    "NCCL's user guide, Communicators",
)
N6 = Rule(
    "N6",
    "an NCCL result is ready only after a wait for its call, or for a later one on its communicator",
    "ProcessGroupNCCL.hpp",
)
N7 = Rule(
    "N7",
    "NCCL takes contiguous tensors on a GPU, and ignores tags; for a transfer, dense suffices",
    f"{_PGN}, check_gpu_single_tensor",
)
N8 = Rule(
    "N8",
    "NCCL needs equal element counts and dtypes on all sides, whatever the shapes, and has no int16",
    "NCCL's user guide, Point-to-point; NCCLUtils.hpp",
)
N9 = Rule(
    "N9",
    "with `device_id`, a new NCCL group is split from its parent, so every rank of that must make the call",
    f"{_C10D}, _new_process_group_helper",
)
G1 = Rule("G1", "gloo pairs a group's collectives by their number, and they may overtake each other", _RUN)
G2 = Rule("G2", "gloo's transfers are independent, also in a batch, and each needs its own wait", _RUN)
G3 = Rule("G3", "a gloo transfer takes one wait: a second hangs, and `is_completed()` never becomes true", _RUN)
G4 = Rule("G4", "gloo cancels a transfer whose handle is dropped before the peer has posted its half", _RUN)
G5 = Rule("G5", "gloo's `monitored_barrier` does not meet `barrier`", _RUN)
G6 = Rule(
    "G6",
    "gloo takes a strided tensor's memory for its elements, gathers only equal shapes, and has no int16 collectives",
    _RUN,
)
G7 = Rule("G7", "gloo needs equal element counts, whatever the shapes, but a receive may be larger than its send", _RUN)
G8 = Rule(
    "G8",
    "a group is named by how many the rank has made before, so all ranks must make all groups, in one order",
    f"{_C10D}, _process_group_name",
)
B1 = Rule("B1", "a buffer belongs to an asynchronous call until that is waited for", "torch.distributed's manual")
B2 = Rule(
    "B2", "a group's calls need one order, which two threads that use it at once lack", "torch.distributed's manual"
)

RULES = {rule.name: rule for rule in list(globals().values()) if isinstance(rule, Rule)}


class Backend(NamedTuple):
    """How ops meet. The rules are those to cite when they do not.

    - `has_stream`: a rank's ops run one after another, in the order of issue, however they are waited for. That is
      N1 and N5 together, and it covers the host's wait for a first transfer with a peer.
    - `counts_elements`: ops need equal numbers of elements, and not equal shapes.
    - `fills_prefix`: a receive may be larger than its send.
    """

    has_stream: bool = True
    counts_elements: bool = False
    fills_prefix: bool = False
    of_order: Rule | None = None
    of_sizes: Rule | None = None
    of_waits: Rule | None = None


# An op that states no backend is held to the stricter of the two in each point.
BACKENDS = {
    None: Backend(),
    "nccl": Backend(counts_elements=True, of_order=N1, of_sizes=N8, of_waits=N6),
    "gloo": Backend(has_stream=False, counts_elements=True, fills_prefix=True, of_order=G1, of_sizes=G7, of_waits=B1),
}


def backend_of(op: Op) -> Backend:
    return BACKENDS[op.attrs.get("backend")]
