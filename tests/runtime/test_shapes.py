"""Which steps get a CUDA graph."""

from pathlib import Path

import pytest

from autodeploy import build_graph
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime import shapes
from autodeploy.runtime.sequence import Work
from tests.models import exported

LLAMA_1B = Path(__file__).parents[2] / "benchmarks/models/llama-1b"
TWO_LAYERS = {"model_kwargs": {"num_hidden_layers": 2, "vocab_size": 512}}


def prefill_graphs(**graphs):
    sizes = {"max_num_tokens": 4096, "max_batch_size": 256}
    with exported().deploy(cuda_graph_config=graphs, **sizes) as llm:
        found = shapes.graph_shapes(llm.graph, llm.config)
    return [(shape.tokens, shape.prefills) for shape in found if shape.padded]


def test_graphs_double_in_size_while_steps_would_wait_for_their_launches(monkeypatch):
    assert prefill_graphs(token_counts=[600]) == [(600, 9), (1024, 16), (2048, 32), (4096, 64)]
    assert prefill_graphs(token_counts=[]) == []
    monkeypatch.setattr(shapes, "launch_bound", lambda module: 2047)
    assert prefill_graphs(token_counts=[600]) == [(600, 9), (1024, 16)]


def test_four_bit_weights_take_as_much_arithmetic_as_any():
    plain, four_bits = (
        shapes.launch_bound(build_graph(LLAMA_1B, capability=(9, 0), **TWO_LAYERS, **more)[0])
        for more in ({}, {"quantization": "nvfp4"})
    )
    assert 0.9 * plain < four_bits <= plain


@pytest.mark.parametrize(
    ("tokens", "prefills", "fits"),
    [(8192, 128, True), (7168, 1, True), (7167, 1, False), (8193, 1, False), (8192, 129, False)],
)
def test_a_large_graph_takes_only_steps_that_nearly_fill_it(tokens, prefills, fits):
    graph = StepShape(8192, 256, 256, 128, padded=True)
    assert shapes.fits(StepShape(tokens, 200, 200, prefills), graph, launch_bound=8191) is fits


def test_a_graph_that_runs_faster_than_any_launch_takes_small_steps_too():
    graph = StepShape(8192, 256, 256, 128, padded=True)
    assert shapes.fits(StepShape(300, 200, 200, 1), graph, launch_bound=8192)


@pytest.mark.parametrize(
    ("cached", "tokens", "replays"), [(0, 4095, True), (0, 4096, False), (32, 4096, True)]
)
def test_only_a_prompt_that_sdpa_takes_stays_out_of_graphs(cached, tokens, replays):
    graph = StepShape(4096, 4, 4, 4, padded=True)
    with exported().deploy() as llm:
        llm.engine.runner.graphs = {graph: None}
        chosen = llm.engine.runner.shape_for([Work(None, cached, cached + tokens, True, range(0))])
    assert (chosen == graph) is replays
