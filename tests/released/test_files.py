"""What each release stored opens, whole. A folder here is never changed: each release gets a new one."""

from pathlib import Path

import numpy as np
import pytest

import ircli

VERSIONS = sorted(Path(__file__).parent.glob("format*"))
PROGRAMS = [path for folder in VERSIONS for path in sorted(folder.glob("*/whole.*"))]
RANKS = [path for folder in VERSIONS for path in sorted(folder.glob("*/ranks*"))]


def label(path):
    return "/".join(path.parts[-3:])


def assert_computes(programs, case, expected="expected.npz", **options):
    results = ircli.run(programs, ircli.load_tensors(case / "inputs.npz"), **options)
    stored = ircli.load_tensors(case / expected)
    assert results.keys() == stored.keys()
    for name in stored:
        np.testing.assert_allclose(results[name], stored[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_there_are_files_for_the_version_that_is_written():
    version = ircli.write(ircli.load(PROGRAMS[0])).split()[1]
    assert any(folder.name.partition("-")[0] == f"format{version}" for folder in VERSIONS) and RANKS


@pytest.mark.parametrize("path", PROGRAMS, ids=label)
def test_a_program_computes_what_it_did_and_still_partitions(path):
    program = ircli.load(path)
    assert_computes(program, path.parent)
    assert ircli.verify_program(program).ok


@pytest.mark.parametrize("path", RANKS, ids=label)
def test_rank_programs_compute_what_they_did_and_are_proved(path):
    ranks = ircli.load_all(path)
    assert_computes(ranks, path.parent)
    assert ircli.verify_ranks(ranks, ircli.load(path.parent / "whole.ir")).checks["proof"] == "passed"


def test_a_report_of_0_2_0_serves_as_a_baseline():
    case = Path(__file__).parent / "format1-0.2.0/step"
    report = ircli.report_cost(ircli.load(case / "forward.yaml", plan=case / "plan.yaml", dims={"length": 64}))
    assert report.judge(case / "report.json").checks["matmul_flops against the baseline"] == "failed"


def test_a_report_of_0_1_0_serves_as_a_baseline():
    case = Path(__file__).parent / "format1/step"
    report = ircli.report_cost(ircli.load(case / "forward.yaml", plan=case / "plan.yaml", mesh={"tp": 1}))
    verdict = report.judge(Path(__file__).with_name("report.json"))
    comparison = verdict.to_json()["comparison"]
    assert verdict.checks["matmul_flops against the baseline"] == "failed"
    assert comparison["causes"] == [{"what": "world", "old": "8", "new": "4"}]
    assert any(
        row["change"] == "went" and row["axes"] == ["tp"] and row["location"] for row in comparison["collectives"]
    )


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)
def test_a_plan_a_pipeline_a_cluster_and_a_checkpoint(folder):
    case = folder / "step"
    program = ircli.load(case / "forward.yaml", plan=case / "plan.yaml")
    assert ircli.diff(program, ircli.load(case / "whole.ir")).equal
    assert_computes(ircli.partition(program, passes=folder / "pipeline.yaml"), case)
    assert ircli.report_cost(program, cluster=folder / "cluster.yaml").to_json()["step_time_s"] > 0
    assert_computes(program, case, "resumed.npz", resume=case / "checkpoint")
