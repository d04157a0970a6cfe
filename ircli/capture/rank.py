"""A rank's process: runs the script as `__main__`, while its framework's recorder looks on."""

from __future__ import annotations

import atexit
import os
import random
import runpy
import shutil
import signal
import sys
import threading
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn, Protocol

from ircli.capture.link import Failure, Job, Link
from ircli.capture.locations import is_ours, is_users
from ircli.support.errors import Location


class Recorder(Protocol):
    """What `start(job, link)` gives in each framework's subpackage."""

    def finish(self) -> NoReturn:
        """Sends the rank's final message, once the script has run to its end."""

    def explain(self, error: BaseException) -> str | None:
        """A hint, if it is recording that made the script raise this."""


def main(descriptor: int, lifeline: int) -> None:
    connection = Connection(descriptor)
    job, rank = connection.recv()
    threading.Thread(target=_end_with_parent, args=(lifeline, job.folder), daemon=True).start()
    link = Link(rank, connection)
    sys.argv = [job.script, *job.arguments]
    random.seed(rank)
    recorder: Recorder | None = None
    try:
        recorder = import_module(f"ircli.capture.{job.framework}").start(job, link)
        assert recorder is not None
        _run(job)
        recorder.finish()
    except BaseException as error:
        if link.inherited:
            raise
        link.end(_describe_failure(error, job, rank, recorder.explain(error) if recorder else None))


def _end_with_parent(lifeline: int, folder: str) -> None:
    os.read(lifeline, 1)
    shutil.rmtree(folder, ignore_errors=True)  # a parent that was killed has left it
    os.killpg(0, signal.SIGKILL)


def _run(job: Job) -> None:
    sys.path.insert(0, os.path.dirname(os.path.realpath(job.script)))
    try:
        runpy.run_path(job.script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    # The interpreter would do these on its way out, and either may still communicate.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def _describe_failure(error: BaseException, job: Job, rank: int, hint: str | None) -> Failure:
    """The script's own traceback, without the frames that run and record it."""
    told = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in told.stack if not is_ours(frame.filename) and "runpy" not in frame.filename]
    told.stack[:] = theirs or ([] if isinstance(error, SyntaxError) else told.stack)
    lines = [Location(frame.filename, frame.lineno or 0) for frame in theirs if is_users(frame.filename)]
    message = f"rank {rank} raised an exception, and nothing was written:\n{''.join(told.format()).rstrip()}"
    return Failure(message, lines[-1] if lines else Location(job.script), hint)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
