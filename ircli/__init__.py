"""ircli: partition a tensor program over a mesh of devices, and verify the rank programs.

These functions do all that the commands do. Bad input raises `InputError`, and rank programs that cannot run
raise `CheckFailed`. numpy is imported only by the functions that compute.
"""

from pathlib import Path

from ircli.support.garbage import pause_collection

with pause_collection():
    from ircli.api.completing import complete_ranks
    from ircli.api.exporting import export_model
    from ircli.api.partitioning import meaning, optimize, partition, partition_stages
    from ircli.api.planning import search_plans
    from ircli.api.reading import inspect, listing, load, load_all, load_tensors, parse, save_tensors, starter
    from ircli.api.reporting import diff, report_cost, report_partition
    from ircli.api.running import run
    from ircli.api.verifying import capture_script, check_script, verify_program, verify_ranks
    from ircli.formats import write
    from ircli.ir import IllFormed, Program
    from ircli.pipeline import Pass, RankPass, Stage, load_plugin
    from ircli.support.errors import CheckFailed, InputError, InternalError, IrcliError, Undecided
    from ircli.support.warning_policy import handle_warnings

if not Path(__path__[0], "passes").is_dir():  # in a checkout, `passes` and `specs` lie beside this folder
    __path__.append(str(Path(__path__[0]).parent))

__version__ = "0.2.0"
__all__ = [
    "CheckFailed", "IllFormed", "InputError", "InternalError", "IrcliError", "Pass", "Program", "RankPass", "Stage",
    "Undecided", "capture_script", "check_script", "complete_ranks", "diff", "export_model", "handle_warnings",
    "inspect", "listing", "load", "load_all", "load_plugin", "load_tensors", "meaning", "optimize", "parse",
    "partition", "partition_stages", "report_cost", "report_partition", "run", "save_tensors", "search_plans",
    "starter", "verify_program", "verify_ranks", "write",
]  # fmt: skip
