import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import h5netcdf
import numpy as np
import pytest
import xarray
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import upix
from checks import assert_within
from upix.api import Draws

FORMAT_1 = Path(__file__).with_name("format_1.nc")


def assert_same(actual, expected):
    slps = tuple(replace(slp, registry=None) for slp in expected.slps)
    sets = expected.sort_components().component_sets
    np.testing.assert_equal(
        asdict(actual), asdict(replace(expected, slps=slps, component_sets=sets))
    )


def test_everything_but_the_model_survives(ragged, tmp_path):
    ragged.save(tmp_path / "résumé 1.nc")
    loaded = upix.load(tmp_path / "résumé 1.nc")
    assert_same(loaded, ragged)
    assert str(loaded) == str(ragged)
    assert (loaded.seed, loaded.settings["tolerance"]) == ((0,), 0.02)
    assert loaded.versions["numpy"] == np.__version__
    with xarray.open_dataset(tmp_path / "résumé 1.nc", engine="h5netcdf") as opened:
        assert opened.attrs["upix_format"] == 1


ARRAYS = arrays.arrays(
    st.sampled_from([bool, np.int8, np.int64, np.float16, np.float32, float, complex, "U3"]),
    st.lists(st.integers(0, 3), max_size=2).map(lambda shape: (3, *shape)),
)
NAMES = st.sampled_from(["a/b", "x[0]", "σ", "平均", "..", "", "header"]) | st.text()


@settings(
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(st.dictionaries(NAMES, ARRAYS, max_size=3), min_size=1, max_size=3))
def test_any_names_and_arrays_survive(make_result, tmp_path, slps):
    weights, marginal = np.array([0.5, 0.3, 0.2]), {"k": (np.arange(2), np.array([0.4, 0.6]))}
    made = make_result(*[("ラベル", 1 / len(slps), Draws(x, weights, 3, marginal)) for x in slps])
    made.save(tmp_path / "any.nc")
    loaded = upix.load(tmp_path / "any.nc")
    assert_same(loaded, made)
    for slp, values in zip(loaded.slps, slps, strict=True):
        assert [x.dtype for x in slp.posterior.values.values()] == [
            x.dtype for x in values.values()
        ]


def test_diagnostics_may_hold_arrays_and_infinities(result, tmp_path):
    diagnostics = {
        "effective_size": np.inf,
        "r_hat": {"x": np.array([1.0, np.nan])},
        "n": np.int8(2),
    }
    made = replace(result, slps=(replace(result.slps[0], diagnostics=diagnostics),))
    made.save(tmp_path / "r.nc")
    assert_same(upix.load(tmp_path / "r.nc"), made)


def test_a_loaded_result_predicts_the_same(result, regression, tmp_path):
    result.save(tmp_path / "r.nc")
    new = regression.model(np.ones(1), np.ones(1))
    assert upix.load(tmp_path / "r.nc").predict(new).log_density == result.predict(new).log_density


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_failed_write_raises_and_keeps_the_file_and_the_result(ragged, tmp_path):
    script = """
import errno, resource, sys, upix
result, limits = upix.load(sys.argv[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
for size in (0, 100, 3000, 20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        result.save(sys.argv[1])
        sys.exit("the write succeeded")
    except OSError as error:
        assert (error.errno, error.filename) == (errno.EFBIG, sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
result.save(sys.argv[2])
"""
    original, copy = tmp_path / "a.nc", tmp_path / "b.nc"
    ragged.save(original)
    before = original.read_bytes()
    subprocess.run([sys.executable, "-c", script, original, copy], check=True)
    assert sorted(tmp_path.iterdir()) == [original, copy]
    assert original.read_bytes() == before
    assert_same(upix.load(copy), ragged)


def test_invalid_paths_are_refused(result, tmp_path):
    with pytest.raises(FileNotFoundError, match="no directory"):
        result.save(tmp_path / "missing" / "r.nc")
    with pytest.raises(FileExistsError, match="not a file"):
        result.save(tmp_path)


def test_the_home_directory_is_expanded(result, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    result.save("~/r.nc")
    assert (tmp_path / "r.nc").is_file()
    assert_same(upix.load("~/r.nc"), result)


def test_damage_is_refused_or_harmless(tmp_path):
    good, whole, path = upix.load(FORMAT_1), FORMAT_1.read_bytes(), tmp_path / "bad.nc"
    for content in (b"", b"a,b\n1,2\n", whole[: len(whole) // 2]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            upix.load(path)
    refusals = []
    for offset in range(0, len(whole), len(whole) // 60):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x55]) + whole[offset + 1 :])
        try:
            assert_same(upix.load(path), good)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 10
    assert all("damaged" in refusal for refusal in refusals)


def test_a_newer_format_is_refused(tmp_path):
    with h5netcdf.File(tmp_path / "new.nc", "w") as file:
        file.attrs["upix_format"] = 2
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        upix.load(tmp_path / "new.nc")


def test_format_1_opens_without_plugins_and_import_stays_light():
    script = f"""
import sys, upix
assert not {{"matplotlib", "xarray", "h5py", "rich"}} & set(sys.modules)
result = upix.load({str(FORMAT_1)!r})
assert not [name for name in sys.modules if name.startswith("upix_")]
print(ascii(result.names), result.slps[0].label, sorted(result.pmf("return")))
assert "log Z" in str(result)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "['on', 'a/\\u03c3[0]', 'return'] on=1 ['off', 'on']\n"


def test_a_large_result_is_thinned_to_its_tolerance(regression, tmp_path):
    x = np.linspace(-1, 1, 400)
    full = upix.infer(regression.model(x, x / 10))
    full = replace(full, settings={**full.settings, "tolerance": 0.03})
    full.save(tmp_path / "thin.nc")
    full.save(tmp_path / "full.nc", thin=False)
    assert_same(upix.load(tmp_path / "full.nc"), full)
    sizes = [(tmp_path / name).stat().st_size for name in ("thin.nc", "full.nc")]
    assert sizes[0] < 4 * len(x) * (0.03**-2 + 1000) < 10**7 < sizes[1]
    thin = upix.load(tmp_path / "thin.nc")
    assert [slp.weight for slp in thin.slps] == [slp.weight for slp in full.slps]
    assert thin.effective_size < full.effective_size
    assert_within(thin.mean("mean"), full.mean("mean"), 0.03 * full.sd("mean"))
    assert np.isin(thin.draws("level")[0], full.draws("level")[0]).all()
