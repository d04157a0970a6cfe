"""A rank's process: runs the script as `__main__`, while its framework's recorder looks on."""

from __future__ import annotations

import atexit
import multiprocessing.context
import os
import random
import runpy
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, Protocol

from ircli.capture.link import Failure, Job, Link
from ircli.capture.locations import is_ours, is_users
from ircli.capture.patching import patch
from ircli.support.errors import Location


class Recorder(Protocol):
    """What `start(job, link)` gives in each framework's subpackage."""

    def finish(self) -> NoReturn:
        """Sends the rank's final message, once the script has run to its end."""

    def explain(self, error: BaseException) -> str | None:
        """A hint, if it is recording that made the script raise this."""


def main(descriptor: int, claims: int) -> None:
    connection = Connection(descriptor)
    job, rank = connection.recv()
    link = Link(rank, connection, socket.socket(fileno=claims) if claims else None, partial(_end_all, job.folder))
    sys.argv = [job.script, *job.arguments]
    random.seed(rank)
    recorder: Recorder | None = None
    try:
        recorder = import_module(f"ircli.capture.{job.framework}").start(job, link)
        assert recorder is not None
        _take_over_workers(job, link, recorder)
        _run(job)
        recorder.finish()
    except BaseException as error:
        if link.inherited:
            raise
        link.end(_describe_failure(error, job, link.rank, recorder.explain(error) if recorder else None))


def _end_all(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # a parent that was killed has left it
    os.killpg(0, signal.SIGKILL)


def _run(job: Job) -> None:
    sys.path.insert(0, os.getcwd() if job.is_module else os.path.dirname(os.path.realpath(job.script)))
    try:
        if job.is_module:
            runpy.run_module(job.script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(job.script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    # The interpreter would do these on its way out, and either may still communicate.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def _take_over_workers(job: Job, link: Link, recorder: Recorder) -> None:
    """Every worker is forked, so that it has the stand-ins. One that makes a process group has become a rank."""
    context = multiprocessing.context
    for kind in (context.SpawnProcess, context.ForkServerProcess):
        for name in ("_Popen", "_after_fork"):
            setattr(kind, name, staticmethod(getattr(context.ForkProcess, name)))

    def run(body: Callable[[], None]) -> None:
        try:
            body()
        except BaseException as error:
            is_exit = isinstance(error, SystemExit)
            if link.inherited or (isinstance(error, SystemExit) and not error.code):
                raise
            cause = (is_exit and error.__context__) or error  # `mp.spawn` turns an exception into an exit code
            link.end(_describe_failure(cause, job, link.rank, recorder.explain(cause)))

    @patch("_bootstrap", BaseProcess)
    def _(original: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
        process.run = partial(run, process.run)
        code = original(process, *args, **kwargs)
        return code if link.inherited else recorder.finish()


def _is_recording(frame: traceback.FrameSummary) -> bool:
    is_detour = "handle_torch_function" in f"{frame.name} {frame.line}"
    return is_detour or is_ours(frame.filename) or "runpy" in frame.filename


def _describe_failure(error: BaseException, job: Job, rank: int, hint: str | None) -> Failure:
    """The script's own traceback, without the frames that run and record it."""
    told = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in told.stack if not _is_recording(frame)]
    told.stack[:] = theirs or ([] if isinstance(error, SyntaxError | ImportError) else told.stack)
    lines = [Location(frame.filename, frame.lineno or 0) for frame in theirs if is_users(frame.filename)]
    message = f"rank {rank} raised an exception, and nothing was written:\n{''.join(told.format()).rstrip()}"
    return Failure(message, lines[-1] if lines else Location(job.script), hint)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
