"""Merged programs, against closed forms and against ordinary staging."""

import functools
import itertools
import linecache
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from upix import call_external, deterministic, dist, factor, model, plate, sample
from upix.analysis import merge_paths
from upix.api import Registry, draw_prior
from upix.graph import ancestors

X = np.random.default_rng(0).normal(size=(30, 9))
Y = np.random.default_rng(1).normal(size=30)
COUNTS = np.random.default_rng(2).poisson(2.0, 30)
KERNEL = 0.6 ** abs(np.arange(30) - np.arange(30)[:, None])


def merge_function(function, *args):
    return merge_paths(Registry(model(function)(*args)), np.random.default_rng(0))


def draw_positions(program, count):
    return program.space.unconstrain(draw_prior(program.latents, count, np.random.default_rng(1)))


def assert_agrees_with_staging(program, count=12):
    positions = draw_positions(program, count)
    assert program.verify(positions)
    log_joint, is_active = program.density(positions)
    for garbage in (np.nan, -np.inf, 7.5):
        changed = program.density(np.where(is_active, positions, garbage))
        np.testing.assert_array_equal(changed[0], log_joint)
        np.testing.assert_array_equal(changed[1], is_active)


def flip(name, probability=0.5):
    return sample(name, dist.Bernoulli(probability))


def draw_normal(name):
    return sample(name, dist.Normal(0.0, 1.0))


def select_predictors(observe, x=X):
    mean = np.zeros(len(x))
    for j in range(x.shape[1]):
        if flip(f"use_{j}", 0.3):
            mean += x[:, j] * sample(f"beta_{j}", dist.Normal(0.0, 0.5))
    observe(mean, sample("noise", dist.LogNormal(0.0, 0.5)))


def compute_joint_log_densities(means, covariances):
    pairs = zip(means, covariances, strict=True)
    return np.array([[stats.multivariate_normal(*pair).logpdf(Y)] for pair in pairs])


LIKELIHOODS = {
    "normal": (dist.Normal, lambda m, s: stats.norm(m, s).logpdf(Y), Y),
    "known_scales": (
        lambda m, s: dist.Normal(m + 1, COUNTS + 1.0),
        lambda m, s: stats.norm(m + 1, COUNTS + 1.0).logpdf(Y),
        Y,
    ),
    "scaled_scales": (
        lambda m, s: dist.Normal(m, s * (COUNTS + 1.0)).to_event(1),
        lambda m, s: stats.norm(m, s * (COUNTS + 1.0)).logpdf(Y),
        Y,
    ),
    "scaled_covariance": (
        lambda m, s: dist.MultivariateNormal(m, s**2 * KERNEL),
        lambda m, s: compute_joint_log_densities(m, s[..., None] ** 2 * KERNEL),
        Y,
    ),
    "scaled_cholesky_factor": (
        lambda m, s: dist.MultivariateNormal(
            jnp.tanh(m), scale_tril=s * np.linalg.cholesky(KERNEL)
        ),
        lambda m, s: compute_joint_log_densities(np.tanh(m), s[..., None] ** 2 * KERNEL),
        Y,
    ),
    "sum_of_covariances": (
        lambda m, s: dist.MultivariateNormal(m, X @ X.T + s * jnp.eye(30)),
        lambda m, s: compute_joint_log_densities(m, X @ X.T + s[..., None] * np.eye(30)),
        Y,
    ),
    "sampled_correlation": (
        lambda m, s: dist.MultivariateNormal(m, KERNEL**s),
        lambda m, s: compute_joint_log_densities(m, KERNEL ** s[..., None]),
        Y,
    ),
    "poisson": (
        lambda m, s: dist.Poisson(jnp.exp(m)),
        lambda m, s: stats.poisson(np.exp(m)).logpmf(COUNTS),
        COUNTS,
    ),
    "logistic": (
        lambda m, s: dist.Bernoulli(logits=m),
        lambda m, s: stats.bernoulli(special.expit(m)).logpmf(Y > 0),
        Y > 0,
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_selection_density_equals_closed_form(name, x64):
    create, compute_log_likelihood, data = LIKELIHOODS[name]
    program = merge_function(select_predictors, lambda *args: sample("y", create(*args), data))
    positions = draw_positions(program, 16)
    use, beta, log_noise = positions[:, :-1:2], positions[:, 1::2], positions[:, -1:]
    terms = stats.bernoulli(0.3).logpmf(use) + use * stats.norm(0, 0.5).logpdf(beta)
    expected = terms.sum(1) + stats.norm(0, 0.5).logpdf(log_noise[:, 0])
    expected += compute_log_likelihood(use * beta @ X.T, np.exp(log_noise)).sum(1)
    log_joint, is_active = program.density(positions)
    np.testing.assert_allclose(log_joint, expected, rtol=1e-10)
    np.testing.assert_array_equal(is_active[:, 1::2], use)
    poisoned = np.where(is_active, positions, np.nan)
    compiled = jax.jit(jax.vmap(program.density.trace))(poisoned)
    np.testing.assert_allclose(compiled[0], expected, rtol=1e-10)


@pytest.mark.parametrize("value", [-1.0, 2.0, 0.5, np.nan, np.inf])
def test_discrete_value_outside_support_has_zero_density(value):
    program = merge_function(select_predictors, lambda m, s: sample("y", dist.Normal(m, s), Y))
    positions = draw_positions(program, 3)
    positions[:, 2] = value
    np.testing.assert_array_equal(program.density(positions)[0], -np.inf)


def regression_tree(point_count=32):
    def sample_subtree(node, size):
        if size > 2 and flip(f"split_{node}", 0.6):
            left, right = (sample_subtree(2 * node + side, size // 2) for side in (0, 1))
            return jnp.concatenate([left[0], right[0]]), left[1] + right[1]
        return jnp.full(size, draw_normal(f"level_{node}")), 1

    curve, leaf_count = sample_subtree(1, point_count)
    deterministic("leaf_count", leaf_count)
    sample("y", dist.Normal(curve, 1.0), observed=np.resize(Y, point_count))
    return curve[::4]


def test_graph_size_does_not_grow_with_branch_count():
    def count_operations(*args):
        return sum(bool(node.op) for node in ancestors(merge_function(*args).density.outputs))

    def observe(mean, noise):
        sample("y", dist.StudentT(4.0, mean, noise), Y)

    wide = np.random.default_rng(3).normal(size=(30, 36))
    assert count_operations(select_predictors, observe, wide) <= 1.2 * count_operations(
        select_predictors, observe
    )
    assert count_operations(regression_tree, 128) <= 1.5 * count_operations(regression_tree, 32)
    assert count_operations(ragged_leaves, 0, 32) <= 1.5 * count_operations(ragged_leaves, 0, 16)


def hierarchical_selection():
    rate, scale = sample("rate", dist.Beta(2.0, 2.0)), sample("scale", dist.Gamma(2.0, 2.0))
    mean = draw_normal("intercept")
    for j in range(9):
        if not flip(f"use_{j}", rate):
            continue
        mean = mean + X[:, j] * sample(f"beta_{j}", dist.Uniform(-scale, scale)) * rate
    with plate("rows", 30):
        sample("y", dist.Normal(mean, scale), Y)
    return {"mean": mean, "kind": "regression"}


def coefficients_in_containers():
    appended, assigned, array = [], dict.fromkeys(range(9), 0.0), jnp.zeros(9)
    for j in range(9):
        if flip(f"use_{j}") == 1:
            appended.append(draw_normal(f"beta_{j}"))
            assigned[j] += 2 * appended[-1]
            array = array.at[j].set(appended[-1] + 1)
        else:
            appended.append(sample(f"beta_{j}", dist.Exponential(3.0)))
    beta = jnp.stack(appended) + jnp.array(list(assigned.values())) - array
    for i in range(8):
        sample(f"y_{i}", dist.Normal((X @ beta)[i], 2.0), Y[i])


def nonlinear_components():
    def sample_wave(j):
        return jnp.sin(X[:, 0] * sample(f"frequency_{j}", dist.HalfNormal(1.0)))

    waves = sum(sample_wave(j) for j in range(9) if flip(f"use_{j}"))
    groups = [
        X[:, :3] @ sample(f"g_{j}", dist.Normal().expand([3])) if flip(f"on_{j}") else 0
        for j in range(8)
    ]
    sample("y", dist.Normal(sum(groups) - waves, 2.0), Y)


def piecewise_constant_levels():
    level, total, levels, totals = 0.0, draw_normal("start"), [], []
    for t in range(15):
        if flip(f"change_{t}", 0.3):
            level = draw_normal(f"level_{t}")
            total += level
        levels.append(jnp.full(2, level))
        totals.append(total)
    sample("y", dist.Normal(jnp.concatenate(levels)), Y)
    sample("z", dist.Normal(jnp.stack(totals)), Y[:15])


def parameters_defined_in_their_arm():
    total = 0.0
    for j in range(9):
        if (x := draw_normal(f"x_{j}")) > 0:
            total += jnp.log(x)
            sample(f"y_{j}", dist.Normal(total, 2.0), Y[j])


def partly_active_stack():
    for j in range(5):
        sample(f"y_{j}", dist.Normal(draw_normal(f"mean_{j}")), Y[j])
    if flip("extra"):
        draw_normal("unread")


def partition_by_masks(node=1, low=-2.0, high=2.0):
    if node < 8 and flip(f"split_{node}", 0.8):
        middle = (low + high) / 2
        left = partition_by_masks(2 * node, low, middle)
        curve = jnp.where(X[:, 0] < middle, left, partition_by_masks(2 * node + 1, middle, high))
    else:
        curve = draw_normal(f"level_{node}")
    if node == 1:
        sample("y", dist.Bernoulli(logits=curve), Y > 0)
    return curve


def slice_assignments():
    def fill_curve(curve, start, stop):
        if stop - start == 1 or not flip(f"split_{start}_{stop}", 0.7):
            return curve.at[start:stop].set(sample(f"rate_{start}_{stop}", dist.Gamma(2.0)))
        middle = (start + stop) // 2
        return fill_curve(fill_curve(curve, start, middle), middle, stop)

    sample("y", dist.Poisson(fill_curve(jnp.ones(8), 0, 8)), COUNTS[:8])


def vector_of_indicators():
    use, count = sample("use", dist.Bernoulli(0.5).expand([9])), 0
    for j in range(9):
        if use[j]:
            count += 1
            sample(f"beta_{j}", dist.Normal(0.0, count))
    return count


def continuous_guards():
    x = draw_normal("x")
    if x > 0:
        factor("log", jnp.log(x))
        weights = sample("weights", dist.Dirichlet(jnp.ones(3)))
        if weights[0] > 0.3 or x > 1:
            deterministic("large", weights)
    elif -0.5 < x < -0.2:
        factor("impossible", -np.inf)
    else:
        factor("log", jnp.log(-x))
    is_both = x > 0 and flip("extra")
    return 1.5 if is_both else x


def bounded_loops():
    count = 0
    for j in range(5):
        if count < 2 and flip(f"use_{j}"):
            count += 1
    index = 0
    while index < 4 and sample(f"u_{index}", dist.Uniform()) < 0.7:
        index += 1
    sample("y", dist.Normal(count, 1.0 + index), 0.3)
    return count, index


def multiway_choice():
    kind, count = (
        sample("kind", dist.Categorical(np.ones(4) / 4)),
        sample("count", dist.Poisson(1.0)),
    )
    if kind == 0:
        noise = dist.Normal(0.0, 1.0)
    elif kind == 1 or kind == 2:
        noise = dist.Normal(draw_normal("shift"), 2.0)
    elif kind == 3:
        noise = dist.Normal(1.0, 3.0)
    if count > 1 or count == 0:
        sample("extra", dist.Binomial(3, 0.5))
    sample("y", noise, 0.2)


class Component:
    def __call__(self, index, *, scale=2.0):
        return scale * self.sample_value(index)

    @model
    def sample_value(self, index):
        if flip(f"use_{index}"):
            return draw_normal(f"value_{index}")
        return 0.0


def indirect_calls():
    scoped = numpyro.handlers.scope(functools.partial(Component(), 0), "outer")
    pick, double = lambda: 3.0 if flip("pick") else 1.0, lambda value: 2 * value
    sample("y", dist.Normal(scoped() + Component()(1, scale=3.0), double(pick())), 0.5)


def leafwise_observations(start=0, stop=16):
    if stop - start == 1 or not flip(f"split_{start}_{stop}", 0.7):
        sample(f"y_{start}_{stop}", dist.Normal(draw_normal(f"mean_{start}_{stop}")), Y[start:stop])
        return
    leafwise_observations(start, (start + stop) // 2)
    leafwise_observations((start + stop) // 2, stop)


def ragged_leaves(start=0, stop=12):
    """The leaves have i.i.d. data of different lengths. Some have none, and some have a plate."""
    if stop - start > 1 and flip(f"split_{start}_{stop}", 0.7):
        ragged_leaves(start, (start + stop) // 2)
        ragged_leaves((start + stop) // 2, stop)
        return
    data = np.arange(start**2, stop**2 - 1) % 3
    rate = sample(f"rate_{start}_{stop}", dist.Exponential(1.0))
    distribution = dist.Poisson(rate).expand([len(data)] if start % 2 else [])
    sample(f"y_{start}_{stop}", distribution, data)


def regressions_of_different_lengths(noise_distribution=dist.Normal):
    x = np.random.default_rng(4).normal(size=(20, 12))
    for child in range(12):
        mean = 0.0
        for parent in range(child):
            if flip(f"edge_{parent}_{child}", 0.3):
                mean += draw_normal(f"weight_{parent}_{child}") * x[:, parent]
        noise = sample(f"noise_{child}", dist.LogNormal())
        sample(f"y_{child}", noise_distribution(mean, noise), x[:, child])


def robust_regressions_of_different_lengths():
    regressions_of_different_lengths(dist.Laplace)


@pytest.mark.parametrize(
    "function",
    [
        regression_tree,
        hierarchical_selection,
        coefficients_in_containers,
        nonlinear_components,
        piecewise_constant_levels,
        parameters_defined_in_their_arm,
        partly_active_stack,
        partition_by_masks,
        slice_assignments,
        vector_of_indicators,
        continuous_guards,
        bounded_loops,
        multiway_choice,
        indirect_calls,
        leafwise_observations,
        ragged_leaves,
        regressions_of_different_lengths,
        robust_regressions_of_different_lengths,
    ],
)
def test_merged_program_agrees_with_staging(function, caplog):
    with caplog.at_level("DEBUG", "upix.merging"):
        program = merge_function(function)
    assert program, caplog.text
    assert_agrees_with_staging(program, 16)


def test_groups_partition_the_draws():
    program = merge_function(regression_tree, 8)
    positions = draw_positions(program, 200)
    groups = program.group_traces(positions)
    assert len({group.path for group in groups}) == len(groups) == 5
    np.testing.assert_array_equal(np.sort(np.concatenate([g.indexes for g in groups])), range(200))
    (root,) = (group for group in groups if group.path == (0,))
    assert root.label == "split_1=0"
    assert list(root.values) == ["split_1", "level_1", "leaf_count", "return"]
    levels = positions[root.indexes, program.space.slices["level_1"]]
    np.testing.assert_array_equal(root.values["return"], np.tile(levels, 2))
    assert program.group_traces(positions[:0]) == []


def test_verify_detects_a_wrong_conjecture():
    def program():
        total = jnp.ones(3) if draw_normal("x") < 6 else 1.0
        factor("sum", jnp.sum(total))

    merged = merge_function(program)
    assert merged.verify(np.array([[0.0]]))
    assert not merged.verify(np.array([[7.0]]))


def sampled_count():
    for j in range(sample("k", dist.Poisson(2.0))):
        draw_normal(f"x_{j}")


def different_shapes():
    factor("sum", (jnp.ones(2) if flip("a") else jnp.ones(3)).sum())


def variable_length_list():
    used = []
    for j in range(3):
        if flip(f"use_{j}", 1e-6):
            used.append(j)
    factor("count", len(used))


def unbounded_recursion(depth=0):
    return unbounded_recursion(depth + 1) if flip(f"more_{depth}") else depth


def unbounded_loop():
    for depth in itertools.count():
        if flip(f"stop_{depth}"):
            break


def rare_exception():
    try:
        if flip("a", 1e-6):
            raise ValueError
    except ValueError:
        factor("penalty", -1.0)


def rare_duplicate_name():
    for j in range(2):
        if flip(f"use_{j}", 1e-6):
            draw_normal("x")


def rare_none():
    value = 1.0 if not flip("a", 1e-6) else None
    factor("penalty", float(value is None))


def external_call_in_arm():
    if (x := draw_normal("x")) > 0:
        factor("weight", call_external(math.log, x))


def rare_nonlocal():
    count = 0

    def increment():
        nonlocal count
        count += 1

    if flip("a", 1e-6):
        increment()
    factor("count", count * draw_normal("x"))


@pytest.mark.parametrize(
    "function",
    [
        sampled_count,
        different_shapes,
        variable_length_list,
        unbounded_recursion,
        unbounded_loop,
        rare_exception,
        rare_duplicate_name,
        rare_none,
        rare_nonlocal,
        external_call_in_arm,
        eval("lambda: 1.0 if flip('a') else 0.0"),
    ],
)
def test_unsupported_model_is_not_merged(function):
    assert merge_function(function) is None
    assert not numpyro.primitives._PYRO_STACK


@pytest.mark.parametrize(
    "mutate",
    [
        lambda state: state["list"].append(1),
        lambda state: state.update(extra=1),
        lambda state: state["array"].fill(1),
        lambda state: state["array"].__setitem__(0, 1),
        lambda state: np.add(state["array"], 1, out=state["array"]),
        lambda state: np.add.at(state["array"], 0, 1),
        lambda state: next(state["iterator"]),
    ],
)
def test_state_of_the_user_is_not_mutated_in_an_arm(mutate):
    state = {"list": [], "array": np.zeros(2), "iterator": iter([0, 1])}

    def program():
        if flip("a", 1e-9):
            mutate(state)

    assert merge_function(program) is None
    assert (len(state), state["list"], next(state["iterator"])) == (3, [], 0)
    assert not state["array"].any()


def test_augmented_assignment_leaves_shared_array_unchanged():
    offset = np.zeros(2)

    def program():
        mean = offset
        if flip("a", 1e-9):
            mean += 1.0
        sample("y", dist.Normal(mean), np.zeros(2))

    log_joint, _ = merge_function(program).density(np.array([[0.0], [1.0]]))
    assert log_joint[1] - log_joint[0] == pytest.approx(special.logit(1e-9) - 1)
    assert not offset.any()


@st.composite
def generate_block(draw, depth=0, is_in_loop=False):
    """Return lines of a function body, in which each `@` stands for a new site name."""
    atoms = st.sampled_from(["flip(@)", "flip(@)", "draw_normal(@) > 0", "a", "not b", "count > 0"])
    tests = atoms | st.builds("({} {} {})".format, atoms, st.sampled_from(["and", "or"]), atoms)
    simple = ["total += X[0] * draw_normal(@)", "count += 1", "total = 0.5 * total + 1", "a = b"]
    lines = []
    for kind in draw(st.lists(st.integers(0, 4 if depth < 3 else 1), min_size=1, max_size=3)):
        if kind == 0:
            lines.append(draw(st.sampled_from(simple)))
        elif kind == 1:
            lines.append(f"total = total - (draw_normal(@) if {draw(tests)} else 2)")
        else:
            is_loop = kind == 4 and not is_in_loop
            headers = ["for j in range(2):"] if is_loop else [f"if {draw(tests)}:", "else:"]
            for header in headers[: kind - 1]:
                body = draw(generate_block(depth + 1, is_in_loop or is_loop))
                lines += [header, *(f"    {line}" for line in body)]
            lines += ["j = 0"] * is_loop
    jumps = ["return total, count", *(["break", "continue"] * is_in_loop)]
    return lines + draw(st.lists(st.sampled_from(jumps), max_size=int(depth > 0)))


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(generate_block())
def test_random_control_flow_agrees_with_staging(block):
    lines = ["j, count, total, a, b = 0, 0, jnp.zeros(9), flip(@), flip(@)", *block]
    text = "def compute():\n" + "".join(f"    {x}\n" for x in [*lines, "return total, count"])
    for index in range(text.count("@")):
        text = text.replace("@", f"f's{index}_{{j}}'" if index > 1 else f"'s{index}'", 1)
    filename, namespace = f"<generated {hash(text)}>", dict(globals())
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), namespace)

    def program():
        total, count = namespace["compute"]()
        sample("y", dist.Normal(total, 1.0 + count), Y[:9])

    merged = merge_function(program)
    assert merged, text
    assert_agrees_with_staging(merged, 8)
