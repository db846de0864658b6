"""Proposer "edit" on a grammar of binary trees."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checks import assert_pmf
from upix import deterministic, dist, factor, infer, model, sample
from upix.api import Registry
from upix_proposers import Edit

# Of two kinds of leaf, and of a binary node.
PROBS = np.array([0.45, 0.45, 0.1])
BRANCH = 2


def sample_tree(index=1):
    """Return the kinds of a random tree's nodes, in preorder."""
    kind = int(sample(f"kind_{index}", dist.Categorical(PROBS)))
    if kind != BRANCH:
        return (kind,)
    return (kind, *sample_tree(2 * index), *sample_tree(2 * index + 1))


@model
def rewarded_trees(log_rewards):
    factor("reward", log_rewards.get(sample_tree(), 0.0))


def test_the_search_climbs_by_adding_nodes_above_subtrees():
    trees = [(2, 0, 1), (2, 1, 2, 0, 1), (2, 0, 2, 1, 2, 0, 1), (2, 0, 2, 1, 2, 1, 2, 0, 1)]
    log_rewards = {tree: 15.0 * rank for rank, tree in enumerate(trees, 1)}
    result = infer(rewarded_trees(log_rewards), proposer="edit")
    expected = np.log(PROBS[list(trees[-1])]).sum() + log_rewards[trees[-1]]
    assert result.slps[0].path == trees[-1]
    assert result.log_evidence == pytest.approx(expected, abs=1e-3)


TREES = st.recursive(
    st.sampled_from([(0,), (1,)]),
    lambda trees: st.tuples(trees, trees).map(lambda pair: (BRANCH, *pair[0], *pair[1])),
    max_leaves=3,
)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(TREES)
def test_every_subtree_gets_a_parent_with_each_leaf(tree):
    registry = Registry(rewarded_trees({}))
    search = Edit().start(registry, 0.01, np.random.default_rng(0))
    edits = search._collect_edits([registry.follow(x) for x in [(0,), (2, 0, 0), (2, 1, 0)]])
    paths = {slp.path for slp in search._apply_edits(registry.follow(tree), edits)}
    insertions = {
        (*tree[:index], BRANCH, leaf, *tree[index:])
        for index in range(len(tree))
        for leaf in (0, 1)
    }
    assert insertions <= paths


def test_a_loop_is_extended_beyond_the_paths_of_high_prior_mass():
    @model
    def geometric():
        count = 0
        while sample(f"continues_{count}", dist.Bernoulli(0.1)):
            count += 1
        factor("tilt", min(count, 6) * math.log(100))
        deterministic("count", count)

    counts = np.arange(30)
    weights = 0.1**counts * 100.0 ** np.minimum(counts, 6)
    result = infer(geometric(), proposer="edit")
    assert_pmf(result, "count", dict(enumerate(weights / weights.sum())), 0.01)


def test_paths_that_were_staged_earlier_hide_no_path_of_high_prior_mass():
    registry = Registry(rewarded_trees({}))
    registry.follow((BRANCH, 0, 1))
    search = Edit().start(registry, 0.01, np.random.default_rng(0))
    pairs = {(BRANCH, left, right) for left in (0, 1) for right in (0, 1)}
    assert {slp.path for slp in search._find_common_paths()} == {(0,), (1,), *pairs}
