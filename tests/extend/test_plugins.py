"""Third-party plugins, one of each kind, with all of the standard ones disabled."""

import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
from scipy import stats

import upix
from checks import assert_within
from upix import api, dist, sample

PLUGIN = """
import upix

@upix.hookimpl
def upix_register_combiners(register):
    register("{name}", "strangers:missing")
"""


@dataclass(frozen=True)
class RandomWalk:
    def init(self, target, particles):
        return ()

    def tune(self, target, state, positions):
        return state

    def step(self, target, particles, state, backend, learning):
        proposed = target.evaluate(particles.position + backend.normal(*particles.position.shape))
        gain = target.log_density(proposed) - target.log_density(particles)
        accepted = np.log(backend.uniform(len(gain))) < gain
        return proposed.where(accepted, particles), state, api.Info(accepted, 0, 0)


class Quadrature:
    def estimate(self, slp, posterior, effort, meter, rng):
        grid = np.linspace(-8, 8, 1601)[:, None]
        total = api.log_sum(np.add(*meter.run(slp.densities.joint, grid)))
        return api.Evidence(float(total + np.log(0.01)), 0.0)


class Chains:
    def advance(self, slp, state, request):
        meter, rng = request.meter(), request.rng()
        target = api.Target.of(slp, meter)
        particles = target.evaluate(np.zeros((4000, 1)))
        for _ in range(40):
            particles = request.kernel.step(target, particles, (), api.HostBackend(rng), 0.0)[0]
        evidence = request.estimator.estimate(slp, None, 0.0, meter, rng)
        return particles.position, api.Estimate(evidence.log_evidence, 0.0, 4000, meter.cost)

    def draws(self, slp, state):
        return api.Draws(slp.space.constrain(state), np.full(len(state), 1 / len(state)))


class BothArms:
    def start(self, registry, tolerance, rng):
        self.registry = registry
        return self

    def propose(self, standings):
        return [self.registry.follow((outcome,)) for outcome in (0, 1)]

    def remainder(self, standings):
        return api.Remainder()


class Weights:
    def combine(self, standings):
        return standings.weights, standings.weight_errors


@dataclass
class CountingExecutor:
    tasks: list = field(default_factory=list)

    def open(self):
        return self

    def map(self, tasks):
        self.tasks += tasks
        return (task() for task in tasks)

    def close(self):
        pass


STRATEGIES = {
    "kernel": RandomWalk,
    "estimator": Quadrature,
    "method": Chains,
    "proposer": BothArms,
    "combiner": Weights,
    "executor": CountingExecutor,
}


def create_plugin(kind, name, factory):
    hook = upix.hookimpl(lambda self, register: register(name, factory))
    return type("Plugin", (), {f"upix_register_{kind}s": hook})()


@pytest.fixture
def empty_registry(monkeypatch):
    """A plugin registry with no plugin in it."""
    monkeypatch.setenv("UPIX_DISABLE", "all")
    api.get_plugin_registry.cache_clear()
    yield api.get_plugin_registry()
    api.get_plugin_registry.cache_clear()


@upix.model
def two_priors():
    x = sample("x", dist.Normal(2.0 if sample("high", dist.Bernoulli(0.5)) else 0.0, 1.0))
    sample("y", dist.Normal(x, 1.0), observed=0.5)


def test_one_of_each_kind_runs_by_name(empty_registry):
    for kind, factory in STRATEGIES.items():
        empty_registry.manager.register(create_plugin(kind, "mine", factory))
    result = upix.infer(two_priors(), **dict.fromkeys(STRATEGIES, "mine"))
    joint = stats.norm.pdf(0.5, [0, 2], np.sqrt(2)) / 2
    assert result.log_evidence == pytest.approx(np.log(joint.sum()))
    assert result.mean("high") == pytest.approx(joint[1] / joint.sum())
    assert_within(result.mean("x"), joint @ [0.25, 1.25] / joint.sum(), np.sqrt(0.5 / 4000))


def test_strategies_may_be_objects_or_functions_of_the_slp(empty_registry):
    options = {kind: factory() for kind, factory in STRATEGIES.items()}
    asked = []
    options["kernel"] = lambda slp: asked.append(slp.label) or RandomWalk()
    upix.infer(two_priors(), **options)
    assert sorted(asked) == ["high=0", "high=1"]
    assert len(options["executor"].tasks) == 2


def test_an_unknown_name_lists_the_installed_names(empty_registry):
    empty_registry.manager.register(create_plugin("combiner", "evidence", Weights))
    with pytest.raises(upix.PluginError, match=r"Did you mean 'evidence'.*Installed: evidence"):
        empty_registry.resolve("combiner", "evidense")
    with pytest.raises(upix.PluginError, match="upix-blackjax"):
        empty_registry.resolve("kernel", "nuts")
    with pytest.raises(TypeError, match=r"write RandomWalk\(\)"):
        empty_registry.resolve("kernel", RandomWalk)


def test_a_name_claimed_twice_is_an_error_only_when_used(empty_registry):
    for name in ("twice", "twice", "once"):
        empty_registry.manager.register(create_plugin("kernel", name, RandomWalk))
    assert empty_registry.resolve("kernel", "once") == RandomWalk()
    with pytest.raises(upix.PluginError, match="claimed by"):
        empty_registry.resolve("kernel", "twice")


def test_entry_points_load_and_a_broken_one_disables_only_itself(tmp_path):
    (tmp_path / "sound.py").write_text(PLUGIN.format(name="strange"))
    (tmp_path / "faulty.py").write_text("raise ImportError('no such library')")
    info = tmp_path / "strangers-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: strangers\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text("[upix]\nfaulty = faulty\nsound = sound\n")
    listing = subprocess.check_output([sys.executable, "-m", "upix"], cwd=tmp_path, text=True)
    for text in ("sound 1.2", "strange", "faulty: ImportError: no such library", "jax", "serial"):
        assert text in listing
