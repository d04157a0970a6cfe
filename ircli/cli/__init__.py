"""The command line: a thin module per command, over the functions of `ircli`."""

from __future__ import annotations

import atexit
import errno
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import click

import ircli
from ircli.cli.options import examples
from ircli.cli.streams import prepare_streams, settle_streams
from ircli.support.errors import CheckFailed, InternalError, IrcliError, IrcliWarning, Undecided, suggest
from ircli.support.files import write_together
from ircli.support.plugin_faults import raised_in_plugin
from ircli.support.plugins import is_plugin
from ircli.support.staging import ENDING_SIGNALS
from ircli.support.text import escape_for_log
from ircli.support.warning_policy import handle_warnings

_COMMANDS = {
    name: "listing" if name == "list" else name
    for name in (
        "init", "export", "inspect", "partition", "verify", "check", "plan", "run", "report", "diff", "opt", "capture",
        "list",
    )
}  # fmt: skip
# As a shell reports a process that the signal has ended.
INTERRUPTED, PIPE_CLOSED = 130, 141
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO, errno.EAGAIN)
_VERDICTS = (CheckFailed.exit_code, Undecided.exit_code)  # after these, the command's reports are still written


class _PipeClosed(Exception):
    """Carries a broken pipe past click, which would exit with 1: the code of a failed check."""


class _Commands(click.Group):
    """Imports a command's module only when the command is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"ircli.cli.{_COMMANDS[cmd_name]}").command if cmd_name in _COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {args[0]!r}; {suggest(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise _PipeClosed from None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)  # which prints --help and --version
        except BrokenPipeError:
            raise _PipeClosed from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=examples("init", "partition prog.yaml --all-ranks -o ranks", "verify prog.yaml ranks"),
)
@click.version_option(ircli.__version__, prog_name="ircli")
def cli() -> None:
    """Partition a tensor program over a mesh of devices, and verify the rank programs.

    \b
    Exit codes: 0 done; 1 a check failed; 2 bad usage or input;
    3 a check or a budget is undecided; 70 a fault in ircli.
    """


def run_command(arguments: Sequence[str] | None = None, finishing: Callable[[], None] = lambda: None) -> int:
    """Runs one command line, and returns its exit code. Every failure becomes one message.

    The command's files take their places last of all, after `finishing`, so a command that fails has changed none.
    """
    try:
        with warnings.catch_warnings(), write_together():
            warnings.simplefilter("default", IrcliWarning)
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            code = _invoke(arguments)
            sys.stdout.flush()
            finishing()
        return code
    except (_PipeClosed, BrokenPipeError):
        return PIPE_CLOSED
    except click.ClickException as error:
        with suppress(OSError):
            error.show()
        return 2
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except IrcliError as error:
        _tell(f"error: {error}")
        return error.exit_code
    except MemoryError:
        _tell("error: out of memory\n  hint: make the sizes smaller with --dim or --shape")
        return 2
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            cause = "standard output is closed" if error.errno == errno.EBADF else str(error.strerror).lower()
            _tell(f"error: cannot write the output: {cause}")
            return 2
        if os.environ.get("IRCLI_TRACEBACK"):
            raise
        if fault := raised_in_plugin(error):
            _tell(f"error: {fault}")
            return fault.exit_code
        _tell(f"error: a fault in ircli itself: {type(error).__name__}: {error}")
        _tell("  hint: please report it; IRCLI_TRACEBACK=1 shows where it happened")
        return InternalError.exit_code


def _invoke(arguments: Sequence[str] | None) -> int:
    try:
        with handle_warnings():
            return int(cli.main(arguments, "ircli", standalone_mode=False) or 0)
    except IrcliError as error:
        if error.exit_code not in _VERDICTS:
            raise
        _tell(f"error: {error}")
        return error.exit_code


def _tell(message: str) -> None:
    with suppress(OSError):
        click.echo(escape_for_log(message), err=True)


def main() -> NoReturn:
    gc.set_threshold(5_000_000, 50, 100)  # the IR is many small objects and has no cycles
    codes: list[int] = []
    atexit.register(_exit_at_once, codes)  # before any library's, so that it runs last
    prepare_streams()
    ending = [number for number in signal.Signals if number.name in ENDING_SIGNALS]
    for number in ending:
        if signal.getsignal(number) is signal.SIG_DFL:  # Python handles Ctrl-C, and `nohup` ignores SIGHUP
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))  # so that no temporary file is left

    def ignore_signals() -> None:
        """The work is done, and the exit code must say so."""
        for number in ending:
            signal.signal(number, signal.SIG_IGN)

    codes.append(run_command(finishing=ignore_signals))
    settle_streams()
    sys.exit(codes[0])


def _exit_at_once(codes: Sequence[int]) -> None:
    """Python would go on to free every op and module. Only a plug-in may count on that, to close its files."""
    if codes and not any(map(is_plugin, list(sys.modules))):
        settle_streams()
        sys.stderr.flush()
        os._exit(codes[0])
