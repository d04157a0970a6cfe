"""Reads what `report --json` printed. Only the four figures must be there: earlier releases wrote fewer keys."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ircli.report.collective_table import Row
from ircli.support.documents.json import load_json
from ircli.support.documents.located import mismatch
from ircli.support.errors import InputError, Location
from ircli.support.files import display_name, read_text

FIGURES = ("recv_bytes", "matmul_flops", "peak_memory_bytes", "step_time_s")
_HINT = "a baseline is what `ircli report --json` prints"
_LARGEST = 1e60  # keeps every figure a float


class Configuration(NamedTuple):
    """What a whole program's report was made from. `inputs` has each one's type and layout, by its name."""

    version: str
    mesh: Mapping[str, float]
    dims: Mapping[str, float]
    plan: Mapping[str, Any]
    passes: list[str]
    inputs: Mapping[str, tuple[str, str]]
    op_counts: Mapping[str, float]


class SavedStage(NamedTuple):
    modules: list[str]
    first: str
    param_bytes: int


class SavedReport(NamedTuple):
    """None stands for what the file does not tell.

    `parts` break figures down, such as `recv_bytes` by axes, and `busiest` has the ranks that reach each figure.
    """

    file: str
    figures: Mapping[str, float | None]
    parts: Mapping[str, Mapping[str, float]]
    busiest: Mapping[str, list[int]]
    lower_bounds: list[str]
    world: float | None
    cluster: str | None
    rates: Mapping[str, float] | None
    configuration: Configuration | None
    stages: Mapping[str, SavedStage] | None
    collectives: list[Row] | None
    warnings: set[tuple[str, str]]
    notes: list[str]
    is_of_ranks: bool


def read_baseline(path: str | Path) -> SavedReport:
    file, text = display_name(path), read_text(path)
    if not text.strip():
        hint = f"{_HINT}; a shell empties the file that this command's output is redirected to"
        raise InputError("the baseline is empty", Location(file), hint)
    return parse_report(load_json(text, file, _HINT), file)


def parse_report(document: object, file: str) -> SavedReport:
    if missing := [key for key in FIGURES if not isinstance(document, Mapping) or key not in document]:
        raise InputError(f"this is no cost report: it lacks {', '.join(missing)}", Location(file), _HINT)
    root = _Entry(document, "", Location(file))
    if root["classes"]:  # it has the four figures too, but perhaps for only some of the ranks
        raise InputError("this is no cost report, but the report of `ircli partition`", Location(file), _HINT)
    estimate, time = root["estimate"], root["step_time_s"]
    return SavedReport(
        file=file,
        figures={key: root[key].amount() if key != "step_time_s" or time else None for key in FIGURES},
        parts=_read_parts(root),
        busiest={key: _read_busiest(root, key) for key in FIGURES if key != "step_time_s"},
        is_of_ranks=root.value.get("configuration", True) is None,
        lower_bounds=[figure for figure, doubts in root["lower_bounds"].items() if doubts.texts()],
        world=root["world"].amount() if root["world"] else None,
        cluster=estimate["cluster"].text() or None,
        rates=estimate["rates"].amounts() if estimate["rates"] else None,
        configuration=_read_configuration(root["configuration"]) if root["configuration"] else None,
        stages={each["place"].text(): _read_stage(each) for each in root["stages"]} if root["stages"] else None,
        collectives=list(map(_read_row, root["collectives"])) if root["collectives"] else None,
        warnings={(each["code"].text(), each["module"].text()) for each in root["warnings"]},
        notes=root["notes"].texts(),
    )


def _read_parts(root: _Entry) -> dict[str, dict[str, float]]:
    parts = {"step_time_s": {key: root[key].amount() for key in ("bubble", "mfu") if root[key]}}
    if root["by_axes"]:
        parts["recv_bytes"] = {"*".join(each["axes"].texts()): each["recv_bytes"].amount() for each in root["by_axes"]}
    if root["memory"]:
        parts["peak_memory_bytes"] = root["memory"].amounts()
    return parts


def _read_busiest(root: _Entry, figure: str) -> list[int]:
    reaching = [each for each in root["by_rank"] if each[figure].amount() == root[figure].amount()]
    return [round(rank.amount()) for each in reaching for rank in each["ranks"]]


def _read_configuration(entry: _Entry) -> Configuration:
    inputs = {
        name: (each["type"].text(), each["layout"].text()) for each in entry["inputs"] for name in each["names"].texts()
    }
    return Configuration(
        version=entry["version"].text(),
        mesh=entry["mesh"].amounts(),
        dims=entry["dims"].amounts(),
        plan={key: each.value for key, each in entry["plan"].items()},
        passes=entry["passes"].texts(),
        inputs=inputs,
        op_counts=entry["op_counts"].amounts(),
    )


def _read_stage(entry: _Entry) -> SavedStage:
    return SavedStage(entry["modules"].texts(), entry["first"].text(), round(entry["param_bytes"].amount()))


def _read_row(entry: _Entry) -> Row:
    kind, module, phase, reason, line = (entry[key].text() for key in ("kind", "module", "phase", "reason", "location"))
    numbered = re.fullmatch(r"(?s)(.+):([0-9]{1,9})", line)
    location = Location(numbered[1], int(numbered[2])) if numbered else Location(line) if line else None
    calls, nbytes = (round(entry[key].amount()) for key in ("count", "bytes"))
    return Row(kind, tuple(entry["axes"].texts()), module, phase, calls, nbytes, reason, location)


class _Entry:
    """A value of the document, with the path that an error names. One that is absent or null is false, and empty."""

    def __init__(self, value: Any, path: str, location: Location) -> None:
        self.value, self._path, self._location = value, path, location

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, key: str) -> _Entry:
        value = self._require(Mapping, "a mapping", {}).get(key)
        return _Entry(value, f"{self._path}.{key}" if self._path else key, self._location)

    def __iter__(self) -> Iterator[_Entry]:
        for index, value in enumerate(self._require(list, "a list", [])):
            yield _Entry(value, f"{self._path}[{index}]", self._location)

    def items(self) -> list[tuple[str, _Entry]]:
        return [(key, self[key]) for key in self._require(Mapping, "a mapping", {})]

    def text(self) -> str:
        return str(self._require(str, "text", ""))

    def texts(self) -> list[str]:
        return [each.text() for each in self]

    def amount(self) -> float:
        number: float = self.value
        if type(number) not in (int, float) or not 0 <= number <= _LARGEST:
            raise self._mismatch("a finite number, 0 or more")
        return number

    def amounts(self) -> dict[str, float]:
        return {key: each.amount() for key, each in self.items()}

    def _require(self, kind: type, wanted: str, empty: object) -> Any:
        if self and not isinstance(self.value, kind):
            raise self._mismatch(wanted)
        return self.value if self else empty

    def _mismatch(self, wanted: str) -> InputError:
        return mismatch(f"the baseline's `{self._path}`", wanted, self.value, self._location, _HINT)
