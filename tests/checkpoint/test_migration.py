"""Checkpoints of earlier releases keep their estimates and draws, and the run continues."""

import contextlib
import lzma
import sqlite3
from pathlib import Path

import numpy as np
import pytest

import upix
from checkpoint.format_1_cases import CASES, bind_mixture
from checks import assert_evidence
from parallel.subjects import CountingExecutor
from traces.samplers import Delegating
from upix import CheckpointError
from upix.checkpoint import codec
from upix.checkpoint.format_1 import recover_paths
from upix.slp.slp import hash_path
from upix_proposers import StartAt

# What the runs that wrote the files returned: log Z, and `get_mean`.
EXPECTED = {
    "auto_importance": (-1294.2675744592839, 2.9535330145741057),
    "auto_unimodal": (-8.058143260980827, 2.9955286205726064),
    "auto_anneal": (-42.62754364664742, 2.999964607960897),
    "auto_summed_out": (-43.21206423255572, 2.999887158417397),
    "auto_exact": (-2.481803232185119, 0.6882089978342096),
    "auto_hierarchy": (-70.2004214242777, -8.914940012139878),
    "anneal": (-43.21331597847442, 2.999861155813959),
    "importance": (-1294.3242189083128, 2.9459546205692937),
    "exact": (-2.481803232185119, 0.6882089978342096),
    "exact_elimination": (-23.79128699998969, 8.258507974010513),
    "mcmc": (-1294.2795282708598, 2.948360595455587),
    "mcmc_summed_out": (None, 2.9998117419537897),
    "rjmcmc": (-3.171437520533317, 3.000598393471216),
    "smc": (-43.11409904800722, 2.999899697988691),
    "vi": (-42.41613070420587, 2.999914767249331),
    "vi_elbo": (-1.8217904989227436, 1.4814787718924616),
    "vmp": (-1.8217882979296909, 1.5000000000000002),
}


@pytest.fixture
def unpack(tmp_path):
    def write_copy(name, directory="format_1"):
        archive = Path(__file__).parent / directory / f"{name}.upix.xz"
        (path := tmp_path / "run").write_bytes(lzma.decompress(archive.read_bytes()))
        return path

    return write_copy


def get_mean(result):
    values, weights = result.slps[0].draws(result.slps[0].names[-1])
    return weights @ values.reshape(len(values), -1).sum(axis=1)


@pytest.mark.parametrize("name", CASES)
def test_format_1_keeps_its_estimates_and_draws(name, unpack, monkeypatch):
    monkeypatch.setattr(codec, "_import_class", lambda name: pytest.fail(f"imported {name}"))
    case, path = CASES[name], unpack(name)
    # The first call migrates the file, and the second reads format 2.
    for _ in range(2):
        options = case.options | {"executor": (executor := CountingExecutor())}
        result = upix.infer(case.bind(), checkpoint=path, **options)
        assert result.converged
        assert not executor.count
        error = 1e-5 if name == "rjmcmc" else 1e-9
        assert (result.log_evidence, get_mean(result)) == pytest.approx(EXPECTED[name], abs=error)


def test_format_1_keeps_an_evidence_that_only_jumps_measured(unpack):
    options = {"checkpoint": unpack("jump_ratios"), "seed": 5, "tolerance": 0.05}
    for _ in range(2):
        executor = CountingExecutor()
        result = upix.infer(bind_mixture(), method="rjmcmc", executor=executor, **options)
        assert result.converged
        assert not executor.count
        actual = result.log_evidence, result.log_evidence_se, result.pmf("count")[3]
        assert actual == pytest.approx((-96.0722177, 0.1042725, 1.797668e-4), rel=1e-5)


def test_format_1_keeps_the_slps_that_the_search_does_not_find(unpack):
    case, proposer = CASES["rjmcmc"], StartAt({"count": 1}, then=None)
    result = upix.infer(case.bind(), checkpoint=unpack("rjmcmc"), proposer=proposer, **case.options)
    assert len(result.slps) == 3
    assert result.log_evidence == pytest.approx(EXPECTED["rjmcmc"][0], abs=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_paths_are_recovered_along_a_walk_of_small_edits(seed):
    rng = np.random.default_rng(seed)
    paths = [(0, 1) * 5 if seed % 2 else (7, 0)]
    for _ in range(20):
        path = list(paths[-1])
        for index in rng.integers(len(path), size=rng.integers(1, 3)):
            path[index] = 1 - path[index] if seed % 2 else path[index] + int(rng.integers(30))
        paths.append(tuple(path))
    assert set(recover_paths(set(map(hash_path, paths)), paths[:1])) == set(paths) - {paths[0]}


def test_format_1_draws_start_a_sampler_only_if_they_miss_the_tolerance(unpack):
    case = CASES["rjmcmc"]
    options = case.options | {"method": Delegating(), "checkpoint": unpack("rjmcmc")}
    stored = upix.infer(case.bind(), **options)
    assert stored.log_evidence == pytest.approx(EXPECTED["rjmcmc"][0], abs=1e-5)
    result = upix.infer(case.bind(), **options | {"tolerance": 0.01})
    starts = result.slps[0].diagnostics["starts"]
    assert len(starts) == 256
    for trace, _ in starts:
        assert trace["terms"] in stored.slp(f"count={trace['count']}").draws("terms")[0]


@pytest.mark.parametrize("name", ["auto_anneal", "auto_exact", "importance", "rjmcmc", "smc"])
def test_format_1_continues_to_a_tighter_tolerance(name, unpack):
    case = CASES[name]
    result = upix.infer(case.bind(), checkpoint=unpack(name), **case.options | {"tolerance": 0.02})
    assert result.converged
    assert_evidence(result, case.log_evidence)


@pytest.mark.parametrize("name", CASES)
def test_format_1_of_another_model_is_refused_and_unchanged(name, unpack):
    case, path = CASES[name], unpack(name)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match="another model"):
        upix.infer(case.bind(shift=1.5), checkpoint=path, **case.options)
    with pytest.raises(CheckpointError, match="its data"):
        upix.infer(case.make_model()(case.data + 1), checkpoint=path, **case.options)
    other = "importance" if case.method == "auto" else "auto"
    with pytest.raises(CheckpointError, match="its method"):
        upix.infer(case.bind(), checkpoint=path, **case.options | {"method": other})
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["auto_hierarchy", "vmp"])
def test_format_1_does_not_depend_on_graph_digests(name, unpack):
    case, path = CASES[name], unpack(name)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as file:
        file.execute("UPDATE visits SET slp = 'other'")
    result = upix.infer(case.bind(), checkpoint=path, **case.options)
    assert result.log_evidence == pytest.approx(EXPECTED[name][0], abs=1e-9)


def test_a_damaged_format_1_file_is_unchanged(unpack):
    case, path = CASES["importance"], unpack("importance")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as file:
        file.execute("DELETE FROM contents WHERE rowid = (SELECT max(rowid) - 1 FROM contents)")
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match="damaged"):
        upix.infer(case.bind(), checkpoint=path, **case.options)
    assert path.read_bytes() == before


def test_format_2_of_another_release_continues_from_its_estimates(unpack):
    case, path = CASES["importance"], unpack("importance", "format_2")
    with pytest.raises(CheckpointError, match="another model"):
        upix.infer(case.bind(shift=1e-3), checkpoint=path, **case.options)
    result = upix.infer(case.bind(), checkpoint=path, **case.options)
    assert np.isclose(result.log_evidence, EXPECTED["importance"][0], rtol=0, atol=1e-9)
    result = upix.infer(case.bind(), checkpoint=path, **case.options | {"tolerance": 0.01})
    assert_evidence(result, case.log_evidence)
