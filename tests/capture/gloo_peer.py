"""Runs a script on real gloo processes, and lists a captured program's calls in the form in which those log theirs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from ircli.analysis.aliasing import nbytes

ON_GLOO = Path(__file__).parent / "scripts" / "on_gloo.py"


def run_on_gloo(command, world, timeout=300, **streams):
    """`command` follows `python`. The ranks meet on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(world)]
    ranks = [
        subprocess.Popen([sys.executable, *command], env=os.environ | {k: str(v) for k, v in each.items()}, **streams)
        for each in environments
    ]
    try:
        codes = [rank.wait(timeout) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if any(codes):
        raise RuntimeError(f"the ranks of {command} exited with {codes}")


def logged_calls(folder, rank):
    return in_order(json.loads(Path(folder, f"calls{rank}.json").read_text()))


def recorded_calls(program):
    """Uneven shards are recorded as a barrier and an exchange with the whole group."""
    calls = []
    for op in program.ops:
        if not op.kind.communicates or op.kind.name in ("wait", "connect"):
            continue
        line, kind, attrs = op.origin.location.line, op.kind.name, op.attrs
        if kind == "exchange" and calls and calls[-1][:2] == [line, "barrier"]:
            calls[-1] = [line, "all_to_all", [part.peer for part in attrs["sends"]], None, nbytes(*op.operands)]
        elif kind == "exchange":
            for kind, side, values in (("send", "sends", op.operands), ("recv", "recvs", op.results)):
                calls += [[line, kind, [part.peer], None, nbytes(values[part.tensor])] for part in attrs[side]]
        else:
            size = nbytes(*(op.results if kind in ("recv", "scatter") else op.operands))
            calls.append([line, kind, list(attrs.get("group") or [attrs["peer"]]), attrs.get("root"), size])
    return in_order(calls)


def in_order(calls):
    """Within one batch, sends and receives have no order."""
    transfers = [[call for call in calls if call[1] == kind] for kind in ("send", "recv")]
    return [call for call in calls if call[1] not in ("send", "recv")], *transfers
