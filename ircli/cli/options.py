"""The options that several commands share. Each group reaches its command as one object."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

import ircli
from ircli.cli.paths import INPUT
from ircli.cli.progress import Stopwatch
from ircli.ir import Program
from ircli.pipeline import Stage, all_passes, parse_passes, pipeline_files, read_pipeline
from ircli.support.errors import InputError, IrcliWarning, suggest
from ircli.support.files import STANDARD_STREAM
from ircli.support.progress import WATCHER
from ircli.support.units import parse_size
from ircli.support.warning_policy import ALL, CODES, current_policy

if TYPE_CHECKING:
    from rich.console import Console

    from ircli.report.terminal import Page

Command = Callable[..., Any]
T = TypeVar("T")


def _group_options(name: str, holder: Any, *options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Adds `options`, whose values are the fields of `holder`, to a command as its argument `name`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**given: Any) -> Any:
            return command(**{name: holder(*map(given.pop, holder._fields))}, **given)

        decorated: Command = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def _as_size(text: str) -> int:
    if not (text.strip().isascii() and text.strip().isdigit() and len(text) < 19):
        raise click.BadParameter(f"{text!r} is not an integer, 0 or more")
    return int(text)


def _as_sizes(ctx: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    pairs = [entry.partition("=") for text in given for entry in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise click.BadParameter(f"write it as {option.metavar}")
    return _as_mapping((name.strip(), _as_size(size)) for name, _, size in pairs)


def _as_shapes(ctx: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, tuple[int, ...]]:
    pairs = [text.rpartition("=") for text in given]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("write it as x=2,1,28,28")
    return _as_mapping((name, tuple(map(_as_size, sizes.split(","))) if sizes else ()) for name, _, sizes in pairs)


def _as_mapping(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    values: dict[str, T] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given twice, as {values[name]} and as {value}; keep one")
    return values


def parse_with(parse: Callable[[str], T], advice: str) -> Callable[[click.Context, click.Parameter, Any], T | None]:
    def convert(ctx: click.Context, option: click.Parameter, given: str | None) -> T | None:
        try:
            return None if given is None else parse(given)
        except ValueError:
            raise click.BadParameter(f"{given!r} {advice}") from None

    return convert


as_bytes = parse_with(parse_size, "is no size; write it as 512, 64KiB or 1.5GB")


def _load_plugins(ctx: click.Context, option: click.Parameter, files: Sequence[str]) -> None:
    if ctx.resilient_parsing:  # completing a word runs no code
        return
    for file in files:
        ircli.load_plugin(file)


def complete_from(names: Callable[[], Iterable[str]]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    return lambda ctx, option, begun: [name for name in names() if name.startswith(begun)]


def examples(*commands: str) -> str:
    """The end of a command's help. Tests run each line."""
    return "\b\nExamples:\n" + "\n".join(f"  ircli {command}" for command in commands)


load_option = click.option(
    "--load",
    multiple=True,
    type=INPUT,
    metavar="FILE.py",
    expose_value=False,
    callback=_load_plugins,
    help="Bring in your own ops, passes and kernels.",
)
inputs_option = click.option(
    "--inputs",
    multiple=True,
    type=INPUT,
    metavar="FILE",
    help="Tensors by name: .npz, .safetensors, .pt2, .pdiparams. Later files win.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON to standard output.")
github_option = click.option(
    "--github/--no-github",
    default=lambda: os.environ.get("GITHUB_ACTIONS") == "true",
    help="Annotate the findings; on by itself when GITHUB_ACTIONS is true.",
)
format_option = click.option(
    "--format", "form", type=click.Choice(["text", "yaml"]), help="The form to write; by default, that of the suffix."
)


class Source(NamedTuple):
    """How to read PROG."""

    plan: Sequence[str]
    settings: Sequence[str]
    mesh: dict[str, int]
    dims: dict[str, int]
    shapes: dict[str, tuple[int, ...]]

    def load(self, path: str, inputs: Sequence[str] = ()) -> Program:
        return ircli.load(path, inputs=inputs, **self._asdict())

    def load_all(self, path: str, inputs: Sequence[str] = ()) -> list[Program]:
        return ircli.load_all(path, inputs=inputs, **self._asdict())


source_options = _group_options(
    "source",
    Source,
    click.option("--plan", multiple=True, type=INPUT, metavar="FILE", help="How to distribute it. Later files win."),
    click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set one key of the plan."),
    click.option("--mesh", multiple=True, metavar="dp=2,tp=4", callback=_as_sizes, help="Resize or supply the mesh."),
    click.option("--dim", "dims", multiple=True, metavar="batch=8", callback=_as_sizes, help="Set a named size."),
    click.option(
        "--shape", "shapes", multiple=True, metavar="x=2,28", callback=_as_shapes, help="Fix a dynamic input."
    ),
    load_option,
)


class Passes(NamedTuple):
    """Which passes to run, and how."""

    pipeline: str | None
    listed: Sequence[str]
    print_after: Sequence[str]
    verify_each: bool

    def keywords(self, default: str | None = "default") -> dict[str, Any]:
        """For `ircli.optimize` and `ircli.partition`."""
        if self.pipeline and self.listed:
            raise click.UsageError("give --pipeline or -p, not both; -p also takes a built-in pipeline's name")
        passes = [step for each in self.listed for step in parse_passes(each)]
        if not self.listed and (name := self.pipeline or default):
            _, passes = read_pipeline(name)
        if not passes and (self.print_after or self.verify_each):
            self._replace(pipeline=None).refuse_if_given("none is chosen with -p or --pipeline")
        names = {step.name for step in passes}
        for wanted in self.print_after:
            if wanted != "all" and wanted not in names:
                raise InputError(f"--print-after {wanted}: no such pass is run", hint=suggest(wanted, names))
        observer = self._print if self.print_after else None
        return {"passes": passes, "verify_each": self.verify_each, "observer": observer}

    def refuse_if_given(self, reason: str) -> None:
        """For where no pass runs. `reason` says why, as in "these are rank programs"."""
        for option, given in zip(("--pipeline", "-p", "--print-after", "--verify-each"), self, strict=True):
            if given:
                raise InputError(f"{option} can take no effect, since no pass runs: {reason}", hint="leave it out")

    def _print(self, stage: Stage) -> None:
        if "all" in self.print_after or stage.name in self.print_after:
            click.echo(f"# after {stage.name}\n{ircli.write(stage.program, 'text')}", err=True)


pass_options = _group_options(
    "passes",
    Passes,
    click.option(
        "--pipeline",
        type=INPUT,
        metavar="NAME|FILE",
        shell_complete=complete_from(pipeline_files),
        help="The passes to run (see `ircli list pipelines`).",
    ),
    click.option(
        "-p",
        "--pass",
        "listed",
        multiple=True,
        metavar="PASS[:OPTION=VALUE,...]",
        shell_complete=complete_from(all_passes),
        help="A pass, or a built-in pipeline, to run; repeat it.",
    ),
    click.option(
        "--print-after",
        multiple=True,
        metavar="PASS|all",
        shell_complete=complete_from(all_passes),
        help="Print the IR to standard error after a pass.",
    ),
    click.option("--verify-each", is_flag=True, help="Check the IR after every pass."),
)


def name_subject(paths: Sequence[str | None], source: Source, passes: Passes, junit: str | None) -> str:
    """What tells the checks of one job apart. Standard input has no name, so the JUnit file's stands in."""
    files = [junit if path == STANDARD_STREAM else path for path in (*paths, *source.plan)]
    sizes = [f"{name}={size}" for given in (source.mesh, source.dims, source.shapes) for name, size in given.items()]
    return " ".join(filter(None, [*files, *source.settings, *sizes, passes.pipeline, *passes.listed]))


def _get_stopwatch(ctx: click.Context) -> Stopwatch:
    if "stopwatch" not in ctx.meta:
        token = WATCHER.set(ctx.meta.setdefault("stopwatch", Stopwatch()))
        ctx.call_on_close(lambda: WATCHER.reset(token))
    stopwatch: Stopwatch = ctx.meta["stopwatch"]
    return stopwatch


def _silence(ctx: click.Context, option: click.Parameter, quiet: bool) -> bool:
    if quiet:
        warnings.simplefilter("ignore", IrcliWarning)
    _get_stopwatch(ctx).shows_bar = not quiet and sys.stderr.isatty()
    return quiet


def _time(ctx: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        ctx.call_on_close(_get_stopwatch(ctx).print_timings)


def _set_policy(ctx: click.Context, option: click.Parameter, entries: Sequence[str]) -> None:
    policy = current_policy()
    for entry in () if ctx.resilient_parsing else entries:
        (policy.accept if option.name == "accept" else policy.make_fatal)(entry, ctx.command.name)


def _policy_option(name: str, metavar: str, choices: Sequence[str], text: str) -> Callable[[Command], Command]:
    """Eager, since `--load` may warn while the options are still being read."""
    return click.option(
        name,
        multiple=True,
        is_eager=True,
        expose_value=False,
        metavar=metavar,
        callback=_set_policy,
        shell_complete=complete_from(lambda: choices),
        help=text,
    )


class _Quiet(click.Option):
    """Every command has this option, so it also refuses a repeated one, of which click would keep only the last."""

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        super().add_to_parser(parser, ctx)
        parse = parser.parse_args

        def parse_once_each(args: list[str]) -> tuple[object, object, object]:
            values, rest, order = parse(args)
            for option, times in Counter(order).items():
                if times > 1 and _holds_one_value(option) and not ctx.resilient_parsing:
                    names = "/".join(option.opts + option.secondary_opts)
                    ctx.fail(f"{names} is given {times} times, but takes one value; keep one")
            return values, rest, order

        parser.parse_args = parse_once_each


def _holds_one_value(option: click.Parameter) -> bool:
    if not isinstance(option, click.Option) or option.multiple:
        return False
    return not option.is_flag or bool(option.secondary_opts)


def quiet_option(command: Command) -> Command:
    """Adds the options about what a command tells beside its result."""
    timings = click.option(
        "--timings", is_flag=True, expose_value=False, callback=_time, help="Show where the time went."
    )
    quiet = click.option("-q", "--quiet", cls=_Quiet, is_flag=True, callback=_silence, help="Silence all but errors.")
    accept = _policy_option("--accept", "CODE[:MODULE]", [*CODES], "Silence the warnings that have this code.")
    fatal = _policy_option("--fatal", "CODE|all", [*CODES, ALL], "Exit 1 after a warning that has this code.")
    return quiet(accept(fatal(timings(command))))


def console(stderr: bool = True) -> Console:
    """Names from users' files are text, so nothing that is printed counts as markup."""
    from rich.console import Console

    class Plain(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError  # rich would exit with 1, which means that a check failed

    return Plain(stderr=stderr, markup=False, emoji=False, highlight=False)


def tell_page(page: Page) -> None:
    """Prints to standard error without rich, whose import takes a fifth of a small partition's time."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") in ("dumb", "unknown")
    color = False if is_plain else bool(os.environ.get("FORCE_COLOR")) or None
    for text, style in page.lines:
        styles: dict[str, Any] = {style: True} if style in ("bold", "dim") else {"fg": style}
        click.echo(click.style(text, **styles) if style else text, err=True, color=color)


def print_json(document: object) -> None:
    import json

    click.echo(json.dumps(document, indent=2))
