"""Serves the ranks until each has sent its final message, and ends them all whatever happens.

All data passes here, so a deadlock is seen, not timed.
"""

from __future__ import annotations

import pickle
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any

from ircli.capture.link import Address, Answer, Ask, Failure, Job, Post, Probe, Recording, Step
from ircli.capture.processes import PATIENCE, Process, Worker
from ircli.support.errors import CheckFailed, InputError, Location
from ircli.support.text import name_ranks

_SHOWN = 8
_LAUNCHER = -1  # in place of a rank: the script's own process, once its workers are the ranks
_PROGRESS_EVERY = 15  # seconds


def run_ranks(
    job: Job, ranks: Sequence[int], at_once: int, may_launch: bool, timeout: float, quiet: bool
) -> dict[int, list[Recording]]:
    """The recordings of each rank: one, unless the script starts its workers several times.

    Ranks that exchange data must all run `at_once`. If the script `may_launch` them itself, it runs only once until
    that is known.
    """
    with TemporaryDirectory(prefix="ircli_") as folder, ExitStack() as cleanup:
        server = _Server(job._replace(folder=folder), ranks, at_once, may_launch, quiet, cleanup)
        return server.serve(timeout)


class _Server:
    def __init__(
        self, job: Job, ranks: Sequence[int], at_once: int, may_launch: bool, quiet: bool, cleanup: ExitStack
    ) -> None:
        self._job, self._at_once, self._may_launch, self._quiet, self._cleanup = (
            job,
            at_once,
            may_launch,
            quiet,
            cleanup,
        )
        self._first, self._unstarted = ranks[0], deque(ranks)
        # Datagrams do not mix, however many workers send them.
        self._claims, self._claiming = map(cleanup.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        self._claims.setblocking(False)
        self._messages: dict[Address, Any] = {}
        self._asks: dict[tuple[int, int], Ask] = {}  # by rank and ticket
        self._running: dict[int, Worker] = {}
        self._recordings: defaultdict[int, list[Recording]] = defaultdict(list)
        self._step = 0
        # A probe counts only if nothing else has been heard since it was sent.
        self._probed: set[int] = set()
        self._blocked: set[int] = set()
        self._next_probe = 0.0

    def serve(self, timeout: float) -> dict[int, list[Recording]]:
        start = told = time.monotonic()
        while self._start_ranks():
            now = time.monotonic()
            if now - start >= timeout:
                raise self._describe_timeout(timeout)
            if now - told >= _PROGRESS_EVERY and not self._quiet:
                told, where = now, f"in step {self._step}" if self._step else "before its first step"
                print(f"capture: after {now - start:.0f} s, the script is {where}", file=sys.stderr, flush=True)
            wait([self._claims, *(each.connection for each in self._running.values())], min(timeout, PATIENCE))
            self._hear_all()
            self._take_claims()
            self._answer()
        return dict(sorted(self._recordings.items()))

    def _start_ranks(self) -> bool:
        """Whether any is left to serve. A launcher whose ranks hang or were cut short has nothing more to show."""
        while self._unstarted and len(self._running) < (1 if self._may_launch else self._at_once):
            rank = self._unstarted.popleft()
            self._running[rank] = Process(self._job, rank, self._quiet, self._claiming if rank == self._first else None)
            self._cleanup.callback(self._running[rank].end)
        if self._running.keys() == {_LAUNCHER} and not self._list_unclaimed():
            return not any(runs[-1].stuck or runs[-1].is_cut for runs in self._recordings.values())
        return bool(self._running)

    def _list_unclaimed(self) -> list[int]:
        """The ranks whose workers are yet to come."""
        if _LAUNCHER not in self._running:
            return []
        runs = [len(self._recordings.get(rank, ())) + (rank in self._running) for rank in range(self._job.world)]
        return [rank for rank, count in enumerate(runs) if count < max(runs)]

    def _take_claims(self) -> None:
        with suppress(BlockingIOError):
            while True:
                message, (descriptor,), *_ = socket.recv_fds(self._claims, 64, 1)
                rank, worker = pickle.loads(message), Worker(self._cleanup.enter_context(Connection(descriptor)))
                if _LAUNCHER not in self._running:
                    self._make_launcher()
                self._hear_all()  # the rank's last worker may have ended just now
                if rank in self._running:
                    hint = "give each worker its own `rank` in init_process_group"
                    raise InputError(f"two workers say that they are rank {rank}", Location(self._job.script), hint)
                self._running[rank] = worker
                worker.tell(len(self._recordings.get(rank, ())))

    def _make_launcher(self) -> None:
        launcher = self._running.pop(self._first)
        for process in self._running.values():
            process.end()
        self._running = {_LAUNCHER: launcher}
        self._unstarted.clear()
        self._recordings.clear()

    def _hear_all(self) -> None:
        for rank in list(self._running):
            try:
                while rank in self._running and (message := self._running[rank].listen()) is not None:
                    self._hear(rank, message)
            except EOFError:
                who = "the script" if rank == _LAUNCHER else f"rank {rank}"
                raise InputError(
                    f"{who} died: {self._running[rank].cause_of_death()}", Location(self._job.script)
                ) from None

    def _hear(self, rank: int, message: object) -> None:
        if isinstance(message, Probe):
            self._probed.discard(rank)
            if not message.is_blocked:
                self._blocked.discard(rank)
            return
        self._blocked.clear()
        if isinstance(message, Post):
            self._messages.update(message.messages)
        elif isinstance(message, Ask):
            self._asks[rank, message.ticket] = message
        elif isinstance(message, Step):
            self._may_launch, self._step = False, max(self._step, message.number)
        elif isinstance(message, Failure):
            raise InputError(*message)
        elif isinstance(message, Recording):
            self._may_launch = False
            if rank != _LAUNCHER:
                self._recordings[rank].append(message)
            self._running.pop(rank).end()
            self._probed.discard(rank)
            self._asks = {key: ask for key, ask in self._asks.items() if key[0] != rank}

    def _answer(self) -> None:
        for (rank, ticket), ask in list(self._asks.items()):
            if all(address in self._messages for address in ask.addresses):
                del self._asks[rank, ticket]
                self._running[rank].tell(Answer(ticket, [self._messages.pop(address) for address in ask.addresses]))
        ranks = self._running.keys() - {_LAUNCHER}
        if self._probed or not ranks or {rank for rank, _ in self._asks} != ranks or self._list_unclaimed():
            return
        if self._blocked == ranks:
            for rank, ticket in self._asks:
                self._running[rank].tell(Answer(ticket, None))
            self._asks.clear()
        elif time.monotonic() >= self._next_probe:
            self._probed, self._blocked = set(ranks), set(ranks)
            self._next_probe = time.monotonic() + PATIENCE
            for rank in ranks:
                self._running[rank].tell(Probe())

    def _describe_timeout(self, seconds: float) -> CheckFailed:
        """Ranks that still compute are named first, since the others may only be waiting for them."""
        waiting = {rank: ask for (rank, _), ask in sorted(self._asks.items())}
        states = [f"rank {rank} is still at work" for rank in self._running.keys() - waiting.keys() - {_LAUNCHER}]
        if unclaimed := self._list_unclaimed():
            states.append(f"no worker has called init_process_group for {name_ranks(unclaimed)}")
        states += [f"rank {rank} waits in {ask.where}" for rank, ask in waiting.items()]
        lines = "".join(f"\n  {state}" for state in states[:_SHOWN])
        message = f"the script has not ended after {seconds:g} s, and nothing was written:{lines}"
        return CheckFailed(message, Location(self._job.script), "stop it sooner with --steps, or raise --timeout")
