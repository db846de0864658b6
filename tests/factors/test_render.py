"""`upix.render` shows the user's names, plates, data and decisions."""

import pickle
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import upix
from upix import deterministic, dist, factor, model, plate, sample


@model
def program():
    k = sample("k", dist.DiscreteUniform(1, 3))
    centre = sample("centre", dist.Normal(0.0, 1.0))
    sample("unused", dist.Normal(np.zeros(4), 1.0))
    with plate("groups", int(k)):
        effect = sample("effect", dist.Normal(centre, 1.0))
    for i in range(50):
        sample(f"y_{i}", dist.Normal(effect.sum(), 30.0), observed=1.0)
    if centre > 0:
        factor("bonus", -centre)
    deterministic("double", 2 * centre)


@pytest.fixture(scope="module")
def result():
    return upix.infer(program(), tolerance=0.1, progress=False)


def parse_graph(digraph):
    nodes = dict(re.findall(r"^\t+(\w+) \[label=(.*)\]$", digraph.source, re.MULTILINE))
    names = {key: re.match(r'"?([^"\\]*?)(\\n|"| \w+=|$)', text)[1] for key, text in nodes.items()}
    edges = {(names[a], names[b]) for a, b in re.findall(r"(\w+) -> (\w+)", digraph.source)}
    return {names[key]: text for key, text in nodes.items()}, edges


def test_factor_graph_nodes_and_edges(result):
    digraph = upix.render(next(slp for slp in result.slps if slp.path == (2, 1)))
    nodes, edges = parse_graph(digraph)
    assert "gray85" in nodes["y_0 … y_49"]
    assert "gray85" not in nodes["effect"]
    assert "k = 2" in nodes
    assert {("centre", "bonus"), ("centre", "centre > 0"), ("centre", "double")} <= {
        (a, b.replace("&#62;", ">")) for a, b in edges
    }
    assert {a for a, _ in edges} == {"centre", "effect", "Normal", "DiscreteUniform"}
    assert re.search(r'label="groups \(2\)"[^}]*label=effect', digraph.source)


def test_decision_tree_weights_sum_to_one(result):
    source = upix.render(result, max_slps=3).source
    root_weights = re.findall(r'\tn -> \w+ \[label="\w+: ([\d.]+)"', source)
    assert sum(map(float, root_weights)) == pytest.approx(1, abs=0.002)
    assert source.count("gray85") == 3
    assert sum(map(int, re.findall(r"(\d+) more SLP", source))) == len(result.slps) - 3


def test_render_result_without_model(result):
    copy = pickle.loads(pickle.dumps(result))
    assert "decision 2" in upix.render(copy).source
    with pytest.raises(ValueError, match="has no model"):
        upix.render(copy.slps[0])
    with pytest.raises(TypeError, match="a model with its data"):
        upix.render(program)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs the graphviz programs")
def test_names_are_escaped():
    names = ["<b>bold</b>", 'a"b:c', "\\N\\", "&amp;", "x -> y;}"]

    @model
    def special_characters():
        with plate(names[0] + "!", 2):
            for name in names[:3]:
                sample(name, dist.Normal())
        for name in names[3:]:
            sample(name, dist.Normal())

    svg = ElementTree.fromstring(upix.render(special_characters()).pipe("svg"))
    assert {*names, names[0] + "! (2)"} <= {x.text for x in svg.iterfind(".//{*}text")}
