"""Which steps get a CUDA graph."""

import pytest

from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime import shapes
from autodeploy.runtime.sequence import Work
from tests.models import exported


def prefill_graphs(**graphs):
    sizes = {"max_num_tokens": 4096, "max_batch_size": 256}
    with exported().deploy(cuda_graph_config=graphs, **sizes) as llm:
        found = shapes.graph_shapes(llm.graph, llm.config)
    return [(shape.tokens, shape.prefills) for shape in found if shape.padded]


def test_only_a_model_that_waits_for_its_launches_gets_a_graph_of_the_largest_step(monkeypatch):
    assert prefill_graphs(token_counts=[128]) == [(128, 8), (4096, 64)]
    assert prefill_graphs(token_counts=[]) == []
    monkeypatch.setattr(shapes, "WORK_PER_LAUNCH", 1)
    assert prefill_graphs(token_counts=[128]) == [(128, 8)]


@pytest.mark.parametrize(
    ("tokens", "prefills", "fits"),
    [(8192, 128, True), (7168, 1, True), (7167, 1, False), (8193, 1, False), (8192, 129, False)],
)
def test_a_large_graph_takes_only_steps_that_nearly_fill_it(tokens, prefills, fits):
    graph = StepShape(8192, 256, 256, 128, padded=True)
    assert shapes.fits(StepShape(tokens, 200, 200, prefills), graph) is fits


@pytest.mark.parametrize(
    ("cached", "tokens", "replays"), [(0, 4095, True), (0, 4096, False), (32, 4096, True)]
)
def test_only_a_prompt_that_sdpa_takes_stays_out_of_graphs(cached, tokens, replays):
    graph = StepShape(4096, 4, 4, 4, padded=True)
    with exported().deploy() as llm:
        llm.engine.runner.graphs = {graph: None}
        chosen = llm.engine.runner.shape_for([Work(None, cached, cached + tokens, True, range(0))])
    assert (chosen == graph) is replays
