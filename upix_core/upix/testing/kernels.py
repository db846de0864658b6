"""The conformance check of kernels: chains started at exact draws must stay stationary."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.modelling import model, sample
from upix.plugins.protocols import Capabilities, Info, Kernel
from upix.sampling.backend import HostBackend, TracedBackend
from upix.sampling.meter import Meter
from upix.sampling.target import Particles, Target
from upix.seeds import create_generator
from upix.slp.slp import SLP, Registry
from upix.slp.traces import run_with_values
from upix.staging.model import Model
from upix.testing.problems import SIGMAS, draw_exact_positions, load_strategy, require

type Mode = Literal["host", "jit", "vmap"]
#: Particles, state, learning rate, random stream → the last state, and each step's results.
type Runner = Callable[[Particles, Any, float, np.random.Generator], tuple[Any, Particles, Info]]

_POOL_SIZE, _STEP_COUNT = 2**17, 64


@model
def _smooth_model() -> None:
    x, scale = sample("x", dist.Normal(0, 1).expand([2])), sample("scale", dist.Gamma(3.0, 3.0))
    sample("y", dist.Normal(scale * x[0] + x[1], 0.6), observed=1.0)


@model
def _guarded_model() -> None:
    held, x = sample("held", dist.Normal(0, 1)), sample("x", dist.Normal(0, 1).expand([2]))
    share = sample("share", dist.Beta(2.0, 3.0))
    count, kind = sample("count", dist.Poisson(2.0)), sample("kind", dist.Binomial(3, 0.4))
    if x[0] - x[1] + 0.4 * (count - kind) > 0:
        mean = x[0] + 0.5 * held + 2 * share + 0.3 * (count + kind)
        sample("y", dist.Normal(mean, 0.6), observed=1.5)


_MOVED_SITES = {
    "continuous": ("x", "share"),
    "discrete": ("count", "kind"),
    "both": ("x", "share", "count", "kind"),
    "all": None,
}


class _Case(NamedTuple):
    """Chains cycle through `betas`, and `pool[i]` is an exact draw at the β of chain i."""

    name: str
    slp: SLP
    betas: tuple[float, ...]
    pool: np.ndarray

    @staticmethod
    def create(name: str, slp: SLP, betas: tuple[float, ...]) -> _Case:
        rng = create_generator(len(betas))
        pools = [draw_exact_positions(slp, beta, _POOL_SIZE, rng) for beta in betas]
        return _Case(name, slp, betas, np.stack(pools, 1).reshape(-1, slp.space.dimension))


@functools.cache
def _create_standard_cases() -> tuple[_Case, _Case]:
    smooth, guarded = Registry(_smooth_model()).follow(()), Registry(_guarded_model()).follow((1,))
    return (
        _Case.create("a smooth target", smooth, (1.0,)),
        _Case.create("a tempered target with a guard", guarded, (1.0, 0.2)),
    )


def check_kernel(
    kernel: str | Kernel,
    *,
    moves: Literal["continuous", "discrete", "both", "all"] = "continuous",
    modes: Collection[Mode] | None = None,
    model: Model | None = None,
    sites: Collection[str] | None = None,
    rows: int = 4096,
    seed: int = 0,
) -> None:
    """Check that a kernel leaves known targets invariant, and keeps to its path and its block.

    After some tuning, chains run from exact draws. Their averages must match those of other
    exact draws. With the default `rows`, it detects a bias of a tenth of a standard deviation.

    Args:
        kernel: A name or an object.
        moves: The kind of coordinates that the kernel is for. With "all" it gets every latent in
            one block, as a kernel needs that swaps whole positions.
        modes: Where it must run: with NumPy, under `jax.jit`, and under `jax.vmap`. By default
            all three, or only the first if the kernel declares `prefers_host`.
        model: For a kernel written for one model, such as a Gibbs conditional: that model, with
            few data and a bounded likelihood. One of its SLPs is the target, at β = 1.
        sites: The latents of `model` that the kernel moves; all by default.
        rows: The number of chains.
        seed: Seeds the chains.
    """
    if moves not in _MOVED_SITES:
        raise ValueError(f"moves must be one of {list(_MOVED_SITES)}, not {moves!r}")
    if modes is not None and (not modes or set(modes) - set(_RUNNERS)):
        raise ValueError(f"modes must be some of {list(_RUNNERS)}, not {modes!r}")
    if not 64 <= rows <= _POOL_SIZE // 4 or rows % 2:
        raise ValueError(f"rows must be an even number from 64 to {_POOL_SIZE // 4}, not {rows!r}")
    with load_strategy("kernel", kernel) as strategy:
        modes = modes or (["host"] if Capabilities.of(strategy).prefers_host else _RUNNERS)
        trials: list[tuple[_Case, Collection[str] | None, Mode]]
        if model:
            case = _Case.create(
                repr(model), run_with_values(Registry(model), {}, create_generator(0))[0], (1.0,)
            )
            trials = [(case, sites, mode) for mode in modes]
        else:
            smooth, guarded = _create_standard_cases()
            trials = [(guarded, _MOVED_SITES[moves], mode) for mode in modes]
            if moves != "discrete":
                trials.insert(0, (smooth, None, next(iter(modes))))
        for index, (case, names, mode) in enumerate(trials):
            trial = _Trial(strategy, case, _select_block(case.slp, names), rows, mode)
            try:
                trial.run(create_generator(seed, index))
            except Exception as error:
                error.add_note(f"The check was on {case.name}, in mode {mode!r}.")
                raise


def _select_block(slp: SLP, names: Collection[str] | None) -> np.ndarray:
    columns, slices = np.arange(slp.space.dimension), slp.space.slices
    if unknown := set(names or ()) - set(slices):
        raise ValueError(f"{slp} has no latent {min(unknown)!r}, only {', '.join(slices)}.")
    return np.sort(np.concatenate([columns[slices[name]] for name in names or slices]))


@dataclass(frozen=True)
class _Trial:
    kernel: Kernel
    case: _Case
    block: np.ndarray
    rows: int
    mode: Mode

    def run(self, rng: np.random.Generator) -> None:
        slp, betas, pool = self.case.slp, self.case.betas, self.case.pool
        beta = np.resize(betas, self.rows) if len(betas) > 1 else betas[0]
        target = Target.of(slp, Meter()).on(self.block).at(beta)
        runner = _RUNNERS[self.mode](self.kernel, target)
        tuning_particles, start = (
            target.evaluate(pool[i * self.rows :][: self.rows].copy()) for i in (0, 1)
        )

        state = self.kernel.tune(
            target, self.kernel.init(target, tuning_particles), tuning_particles.position
        )
        state = runner(tuning_particles, state, 0.3, rng)[0]
        _, chains, info = runner(start, state, 0.0, rng)
        require(
            np.array_equal(start.position, pool[self.rows : 2 * self.rows]),
            "The kernel wrote into the particles that it was given.",
        )
        self._check_steps(target, start, chains, info)
        for index, beta in enumerate(betas):
            chain_indices = slice(index, None, len(betas))
            exact = target.evaluate(pool[2 * self.rows :][chain_indices])
            self._check_invariance(chains.take((slice(None), chain_indices)), exact, beta)

    def _check_steps(self, target: Target, start: Particles, chains: Particles, info: Info) -> None:
        for name, values in info._asdict().items():
            require(
                values.shape == (_STEP_COUNT, self.rows) and (abs(values - 0.5) < 0.5 + 1e-9).all(),
                f"Info.{name} must hold one value in [0, 1] for each chain, but has shape "
                f"{values.shape[1:]} and values from {values.min()} to {values.max()}.",
            )
        expected = target.evaluate(chains.position.reshape(-1, start.position.shape[1]))
        require(
            np.isfinite(expected.log_prior + expected.log_likelihood).all(),
            "The kernel left the path, or the support of a site.",
        )
        require(
            np.allclose(np.reshape(chains[1:], (2, -1)), expected[1:], 1e-6, 1e-6),
            "The log densities that the kernel returns are not those of its positions.",
        )
        moved_fractions = (chains.position != start.position).any(axis=0).mean(axis=0)
        for column, name in enumerate(_get_column_names(self.case.slp)):
            if column in self.block:
                require(moved_fractions[column] > 0.05, f"The kernel hardly ever moves {name}.")
            else:
                require(
                    not moved_fractions[column], f"The kernel moves {name}, outside of its block."
                )
        discrete = chains.position[..., self.case.slp.space.is_discrete]
        require((discrete == np.round(discrete)).all(), "A discrete coordinate is not an integer.")

    def _check_invariance(self, chains: Particles, exact: Particles, beta: float) -> None:
        for name, visited, expected in _compute_features(self.case.slp, chains, exact):
            # The chains are independent, whatever their autocorrelation.
            actual = visited.mean(axis=0)
            error = np.sqrt(actual.var() / len(actual) + expected.var() / len(expected))
            require(
                abs(actual.mean() - expected.mean()) <= SIGMAS * error + 1e-12,
                f"The kernel does not leave its target invariant: at β = {beta:g} the mean of "
                f"{name}, standardised, is {actual.mean():.4f}, "
                f"not {expected.mean():.4f} ± {error:.2g}.",
            )


def _get_column_names(slp: SLP) -> list[str]:
    return [
        repr(name) + f"[{index}]" * (columns.stop - columns.start > 1)
        for name, columns in slp.space.slices.items()
        for index in range(columns.stop - columns.start)
    ]


def _compute_features(
    slp: SLP, chains: Particles, exact: Particles
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield bounded test functions of location, scale and dependence, at both sets of particles."""
    names = [*_get_column_names(slp), "the log prior", "the log likelihood"]
    actual, expected = ([*np.moveaxis(p.position, -1, 0), *p[1:]] for p in (chains, exact))
    for index, name in enumerate(names):
        mean, scale = expected[index].mean(), expected[index].std() + 1e-6
        for columns in (actual, expected):
            columns[index] = np.clip((columns[index] - mean) / scale, -3, 3)
        yield name, actual[index], expected[index]
    for i, j in itertools.combinations_with_replacement(range(min(len(names) - 2, 12)), 2):
        yield f"{names[i]} × {names[j]}", actual[i] * actual[j], expected[i] * expected[j]


def _create_host_runner(kernel: Kernel, target: Target) -> Runner:
    def run(particles: Particles, state: Any, learning: float, rng: np.random.Generator) -> Any:
        steps = []
        for _ in range(_STEP_COUNT):
            particles, state, info = kernel.step(
                target, particles, state, HostBackend(rng), learning
            )
            steps.append((particles, info))
        return state, *jax.tree.map(lambda *arrays: np.stack(arrays), *steps)

    return run


def _create_traced_loop(kernel: Kernel, host_target: Target) -> Callable[..., Any]:
    target = host_target.trace()

    def run(particles: Particles, state: Any, learning: Any, seeds: jax.Array) -> Any:
        def step(carry: Any, seed: jax.Array) -> Any:
            (particles, state), backend = carry, TracedBackend(seed)
            particles, state, info = kernel.step(target, particles, state, backend, learning)
            return (particles, state), (particles, info)

        (_, state), steps = jax.lax.scan(step, (particles, state), seeds)
        return state, *steps

    return run


def _create_jit_runner(kernel: Kernel, target: Target) -> Runner:
    run = jax.jit(_create_traced_loop(kernel, target))
    return lambda *arguments: jax.device_get(
        run(*_remove_weak_types(arguments[:3]), _draw_seeds(arguments[3], _STEP_COUNT))
    )


def _create_vmap_runner(kernel: Kernel, target: Target) -> Runner:
    run = jax.jit(jax.vmap(_create_traced_loop(kernel, target)))

    def run_batch_of_two(*arguments: Any) -> Any:
        stacked = jax.tree.map(lambda x: np.stack([x, x]), arguments[:3])
        outputs = jax.device_get(run(*stacked, _draw_seeds(arguments[3], 2, _STEP_COUNT)))
        return jax.tree.map(lambda x: x[-1], outputs)

    return run_batch_of_two


def _draw_seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**64, size=shape, dtype=np.uint64)


def _remove_weak_types(tree: Any) -> Any:
    """Convert Python numbers to arrays without weak types, to avoid a second compilation."""
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x)), tree)


_RUNNERS: dict[Mode, Callable[[Kernel, Target], Runner]] = {
    "host": _create_host_runner,
    "jit": _create_jit_runner,
    "vmap": _create_vmap_runner,
}
