"""The benchmarks measure what they say, against correct references."""

import itertools
import json
import time

import numpy as np
import pytest
from scipy import stats

import suite
import tables
import voronoi_reference
from cases import comparisons, partitions, workloads
from checks import assert_within
from cold_start import ProcessError, measure_cold_start
from queries import Query


def test_a_process_is_killed_at_its_timeout_and_keeps_its_last_report():
    def generate_updates():
        yield {"estimate": 1, "slp_count": 2}
        buffer = b"x" * 2**27
        yield {"estimate": len(buffer)}
        time.sleep(600)

    measurement = measure_cold_start("operator:call", generate_updates, timeout=2.0)
    assert measurement.report == {"estimate": 2**27, "slp_count": 2}
    assert measurement.is_timed_out
    assert measurement.cpu_seconds < 2 <= measurement.seconds
    assert measurement.megabytes > 128


def test_a_failed_process_raises_with_its_output():
    with pytest.raises(ProcessError, match="No module named 'absent'"):
        measure_cold_start("absent:function")


def create_record(**fields):
    return {
        "group": "comparisons",
        "case": "coal",
        "scale": 1,
        "size": "191 events",
        "tolerance": 0.01,
        "system": "Eryn",
        "kind": "peers",
        "seed": 0,
        "timeout": 10.0,
        "seconds": 6.0,
        "is_converged": True,
        "error": 0.03,
    } | fields


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "6.0 | 0.030 | 3.0"),
        ({"error": 0.05}, "6.0, wrong | 0.050 | "),
        ({"is_converged": False}, "6.0, not converged | 0.030 | "),
        ({"is_converged": False, "seconds": 10.0}, "over 10 | 0.030 | over 5.0"),
        ({"failure": "Exit status 1.", "error": None}, "failed |  | "),
    ],
)
def test_a_peer_has_a_ratio_only_if_it_is_right_or_timed_out(fields, expected):
    records = [create_record(system="`infer`", kind="infer", seconds=2.0), create_record(**fields)]
    assert tables.create_tables(records)["peers"].endswith(f"| Eryn | {expected} |")


def test_a_page_gets_the_median_over_seeds_of_the_latest_runs(tmp_path, capsys):
    runs = (0, 1.0), (1, 2.0), (2, 3.0), (0, 4.0)
    lines = [json.dumps(create_record(seed=seed, seconds=seconds)) for seed, seconds in runs]
    (tmp_path / "runs.jsonl").write_text("\n".join(lines))
    (tmp_path / "page.md").write_text("Text\n\nTABLE peers\n")
    tables.main(tmp_path / "runs.jsonl", tmp_path / "page.md")
    page = capsys.readouterr().out
    assert page.startswith("Text\n\n| Case |")
    assert page.endswith("| Eryn | 3.0 | 0.030 |  |\n")


def test_importance_sampled_deciles_agree_with_a_skewed_closed_form():
    target = stats.gumbel_r(1.0, 0.5)
    deciles = comparisons.estimate_deciles(lambda x: target.logpdf(x).sum(axis=1), np.ones(3))
    assert_within(target.cdf(deciles), comparisons.DECILES, 0.5 / 25_000**0.5)


@pytest.mark.parametrize("measured", [1.1, 3.0])
def test_the_pedestrian_reference_agrees_with_simulation(measured):
    rng, reference = np.random.default_rng(0), workloads.compute_pedestrian_cdf(measured)
    starts = rng.uniform(0, 3, 100_000)
    positions, distances = starts, np.zeros_like(starts)
    while (is_active := (positions > 0) & (distances < measured + 1)).any():
        steps = is_active * rng.uniform(-1, 1, len(starts))
        positions, distances = positions + steps, distances + np.abs(steps)
    weights = stats.norm.pdf(measured, distances, 0.1)
    estimate = Query("start", tuple(reference)).compute_cdf(starts, weights)
    error = 0.5 * np.sqrt(weights @ weights) / weights.sum()
    assert_within(np.array(list(estimate.values())), np.array(list(reference.values())), error)


def test_the_change_point_reference_agrees_with_enumeration():
    y, expected = np.array([0.3, 2.5, 1.9, -1.0]), []
    for k in range(1, 5):
        gaps = itertools.product(range(len(y) - 1), repeat=k)
        segments = (np.searchsorted(np.sort(x), np.arange(len(y))) for x in gaps)
        expected.append(np.mean([compute_partition_likelihood(y, x) for x in segments]))
    pmf = partitions.compute_change_pmf(y)[:4]
    np.testing.assert_allclose(pmf / pmf.sum(), expected / np.sum(expected))


def test_the_voronoi_reference_agrees_with_prior_sampling(monkeypatch):
    monkeypatch.setattr(voronoi_reference, "MAX_COUNT", 3)
    rng, y = np.random.default_rng(0), np.array([1.0, -1.0])
    locations = np.array([[0.3, 0.4], [0.6, 0.7]])
    joined, separate = (compute_partition_likelihood(y, np.array(x)) for x in ([0, 0], [0, 1]))
    evidences = []
    for k in (1, 2, 3):
        cells = ((rng.random((50_000, k, 1, 2)) - locations) ** 2).sum(axis=-1).argmin(axis=1)
        evidences.append(np.where(cells[:, 0] == cells[:, 1], joined, separate).mean())
    means = voronoi_reference.sample_counts(locations, y, 1500, rng)[:, 5:].mean(axis=1)
    assert_within(means.mean(), np.average([1, 2, 3], weights=evidences), stats.sem(means))


def compute_partition_likelihood(y, labels):
    covariance = np.eye(len(y)) + partitions.LEVEL_SD**2 * (labels == labels[:, None])
    return stats.multivariate_normal.pdf(y, cov=covariance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two_regressions", "sounding", "urn", "exact", "few_slps"])
def test_the_suite_records_and_prints_a_right_run(name, tmp_path, capsys):
    path = tmp_path / "runs.jsonl"
    suite.main([name, "--scales", "1", "--kinds", "infer", "--output", str(path)])
    (record,) = map(json.loads, path.read_text().splitlines())
    assert tables.get_status(record) == "right"
    assert capsys.readouterr().out.strip() == tables.format_tables([record]).strip()
