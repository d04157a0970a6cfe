"""What a pass is; finding passes by name; running them."""

from ircli.pipeline.base import LayerwisePass, Pass, RankPass
from ircli.pipeline.lookup import (
    all_passes,
    find_built_in_pass,
    find_pass,
    load_plugin,
    parse_pass,
    parse_passes,
    pipeline_files,
    read_pipeline,
)
from ircli.pipeline.runner import Observer, Pipeline, Stage

__all__ = [
    "LayerwisePass",
    "Observer",
    "Pass",
    "Pipeline",
    "RankPass",
    "Stage",
    "all_passes",
    "find_built_in_pass",
    "find_pass",
    "load_plugin",
    "parse_pass",
    "parse_passes",
    "pipeline_files",
    "read_pipeline",
]
