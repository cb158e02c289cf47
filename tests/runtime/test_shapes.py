"""Which steps get a CUDA graph."""

from pathlib import Path

import pytest

from autodeploy import build_graph
from autodeploy.config import Layers
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime import shapes
from autodeploy.runtime.sequence import Work
from autodeploy.transforms import Pipeline
from tests.models import exported

LLAMA_1B = Path(__file__).parents[2] / "benchmarks/models/llama-1b"


def prefill_graphs(capability=(9, 0), token_counts=(600,), **settings):
    settings["model_kwargs"] = {"num_hidden_layers": 2, "vocab_size": 512}
    settings["cuda_graph_config"] = {"token_counts": list(token_counts)}
    graph, _ = build_graph(LLAMA_1B, capability=capability, **settings)
    found = shapes.graph_shapes(graph, Pipeline(Layers(None, settings)).config)
    return [(shape.tokens, shape.prefills) for shape in found if shape.padded]


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_graphs_double_in_size_while_steps_would_wait_for_their_launches(quantization):
    assert prefill_graphs(quantization=quantization) == [
        (600, 9),
        (1024, 16),
        (2048, 32),
        (4096, 64),
    ]


@pytest.mark.parametrize(
    "slower", [{"capability": (8, 9)}, {"dtype": "float32"}, {"world_size": 2}]
)
def test_no_graphs_are_added_where_padding_may_cost_more_than_launches(slower):
    assert prefill_graphs(**slower) == [(600, 9)]


def test_without_token_counts_no_prefill_has_a_graph():
    assert prefill_graphs(token_counts=[]) == []


@pytest.mark.parametrize(
    ("tokens", "prefills", "fits"),
    [(8192, 128, True), (7168, 1, True), (7167, 1, False), (8193, 1, False), (8192, 129, False)],
)
def test_a_large_graph_takes_only_steps_that_nearly_fill_it(tokens, prefills, fits):
    graph = StepShape(8192, 256, 256, 128, padded=True)
    assert shapes.fits(StepShape(tokens, 200, 200, prefills), graph, free_up_to=8191) is fits


def test_a_graph_that_runs_faster_than_any_launch_takes_small_steps_too():
    graph = StepShape(8192, 256, 256, 128, padded=True)
    assert shapes.fits(StepShape(300, 200, 200, 1), graph, free_up_to=8192)


@pytest.mark.parametrize(
    ("cached", "tokens", "replays"), [(0, 4095, True), (0, 4096, False), (32, 4096, True)]
)
def test_only_a_prompt_that_sdpa_takes_stays_out_of_graphs(cached, tokens, replays):
    graph = StepShape(4096, 4, 4, 4, padded=True)
    with exported().deploy() as llm:
        llm.engine.runner.graphs = {graph: None}
        chosen = llm.engine.runner.shape_for([Work(None, cached, cached + tokens, True, range(0))])
    assert (chosen == graph) is replays
