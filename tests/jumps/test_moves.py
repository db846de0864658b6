"""Each derived move leaves the reference invariant, which is uniform on the table of quantiles."""

import jax
import numpy as np
import pytest
from scipy import stats

from upix.api import HostBackend, TracedBackend
from upix_jumps.tempered.fitting import Window, fit_field, fit_tables
from upix_jumps.tempered.kernel import Chains, Density, Kernel
from upix_jumps.tempered.layout import Field, Layout
from upix_jumps.tempered.reference import Reference

ROW_COUNT = 4000


def create_kernel():
    rng = np.random.default_rng(0)
    fields = [
        Field(("k",), rng.binomial(5, 0.6, 200) * 1.0, (0, 9)),
        Field(("flag",), rng.binomial(1, 0.2, 200) * 1.0, (0, 1)),
        Field(("kind",), rng.binomial(3, 0.3, 200) * 1.0, (0, 3)),
        Field(("scale",), rng.normal(size=200)),
        Field(("slope",), rng.gamma(2.0, size=200)),
        Field(("edges",), rng.normal(size=200), None, "k", 0),
        Field(("labels",), rng.binomial(1, 0.4, 200) * 1.0, (0, 1), "k", 0),
        Field(("shares",), np.log(rng.gamma(2.0, size=200)), None, "k", 1, True),
        Field(("levels",), rng.gamma(3.0, size=200), None, "k", 1),
    ]
    layout = Layout(capacities={"k": 6}).add_fields(fields)
    windows = [Window(0, 5) if field.key == ("k",) else None for field in layout.fields]
    rows = [
        fit_field(x, np.empty(0), 0, w, rng) for x, w in zip(layout.fields, windows, strict=True)
    ]
    reference = Reference.stack(rows)
    kernel = Kernel(layout, reference.has_cells[layout.column_fields], uses_gradient=True)
    draws = reference.decode(rng.random((100, layout.width)), layout.column_fields)[0]
    return kernel, fit_tables(kernel, reference, draws, np.ones(len(kernel.variants)), rng)


KERNEL, TABLES = create_kernel()


def evaluate_density(values, is_needed):
    """The count and the flag decide what is active, and so does a continuous column."""
    layout = KERNEL.layout
    offsets = np.array([field.offset for field in layout.fields])[layout.column_fields]
    is_active = layout.column_slots < values[:, :1] + offsets
    is_active |= np.arange(layout.width) < 5
    is_active &= (np.arange(layout.width) != 2) | (values[:, 1:2] > 0)
    is_active &= (np.arange(layout.width) != 4) | (values[:, 3:4] > 0)
    return 0.0 * values[:, 0], is_active


def run_sweeps(log_probs, sweep_count, backend, quantiles):
    is_needed = np.ones(ROW_COUNT, bool)
    weights_and_activity = KERNEL.weigh(
        evaluate_density, TABLES.reference, quantiles, is_needed, backend.xp
    )
    chains, tables = (
        Chains(quantiles, *weights_and_activity, is_needed),
        TABLES._replace(log_probs=log_probs),
    )
    tables = jax.tree.map(backend.xp.asarray, tables)
    step_sizes = np.full((1, len(log_probs)), 0.5)
    return KERNEL.run_sweeps(
        Density(evaluate_density, lambda x: (x, evaluate_density(x, True)[1])),
        tables,
        np.zeros(1),
        step_sizes,
        chains,
        sweep_count,
        backend,
    )


def assert_uniform(chains):
    """Each active column, and how adjacent slots relate, with a Bonferroni bound."""
    quantiles, is_active = np.asarray(chains.quantiles), np.asarray(chains.is_active)
    samples = [column[flags] for column, flags in zip(quantiles.T, is_active.T, strict=True)]
    differences = np.diff(quantiles, axis=1) % 1
    samples += [
        x[flags]
        for x, flags in zip(differences.T, (is_active[:, 1:] & is_active[:, :-1]).T, strict=True)
    ]
    p_values = [stats.kstest(x, "uniform").pvalue for x in samples if len(x)]
    assert min(p_values) > 1e-4 / len(p_values)


@pytest.mark.parametrize("index", range(len(KERNEL.variants)), ids=map(str, KERNEL.variant_keys))
def test_each_move_is_invariant(index):
    rng = np.random.default_rng(index)
    log_probs = np.where(np.arange(len(KERNEL.variants)) == index, 0.0, -np.inf)
    with np.errstate(all="ignore"):
        chains, totals = run_sweeps(
            log_probs, 3, HostBackend(rng), rng.random((ROW_COUNT, KERNEL.layout.width))
        )
    assert totals.accepted_counts.sum(axis=1).mean() > 0.3
    assert_uniform(chains)


def test_the_compiled_moves_are_invariant():
    quantiles = np.random.default_rng(0).random((ROW_COUNT, KERNEL.layout.width))
    with jax.enable_x64(True):
        run = jax.jit(lambda seed, x: run_sweeps(TABLES.log_probs, 20, TracedBackend(seed), x))
        chains, totals = run(np.uint64(1), quantiles)
    assert totals.accepted_counts.sum(axis=1).mean() > 20
    assert_uniform(chains)


def test_the_reference_is_the_density_of_its_values():
    """The slope of `decode` is 1 / q, and `encode` is its inverse, in the tails too."""
    fields = np.arange(len(KERNEL.layout.fields))
    quantiles = np.random.default_rng(1).beta(0.3, 0.3, (500, len(fields))).clip(1e-5, 1 - 1e-5)
    values, log_densities = TABLES.reference.decode(quantiles, fields)
    slopes = (TABLES.reference.decode(quantiles + 1e-10, fields)[0] - values) / 1e-10
    np.testing.assert_allclose(-np.log(slopes), log_densities, atol=1e-3)
    np.testing.assert_allclose(TABLES.reference.encode(values, fields), quantiles, atol=1e-9)
