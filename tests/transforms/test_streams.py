"""Which nodes move to the side stream, and in what order they are launched."""

import itertools

import pytest
import torch

from autodeploy import build_graph
from autodeploy.graph.nodes import is_view, op_name, origin
from tests.models import STREAMS, Exporter, assert_serves, tiny_model

pytest.importorskip("triton")


def side_branches(graph):
    """For each branch, the modules of its kernels and of those that run beside it."""
    branches, current = [], None
    for node in graph.graph.nodes:
        name = op_name(node)
        if name == "enter_side_stream":
            branches.append(([], []))
        if name.endswith("_side_stream"):
            current = {"enter": 0, "leave": 1}.get(name.partition("_")[0])
        elif current is not None and not is_view(node):
            branches[-1][current].append(origin(node).module.split(".", 3)[3])
    return branches


def routed(block, x):
    _, weights, ids = block.gate(x)
    return block.experts(x.view(-1, 64), top_k_index=ids, top_k_weights=weights).view(x.shape)


def shared_first(block, x):
    shared = block.shared_experts(x)
    return shared + routed(block, x)


FORWARDS = {
    "routed_first": lambda block, x: routed(block, x) + block.shared_experts(x),
    "shared_first": shared_first,
    "by_keyword": lambda b, x: torch.add(other=routed(b, x), input=b.shared_experts(x=x), alpha=2),
    "after_another_add": lambda block, x: (routed(block, x) * 0.5 + x) + block.shared_experts(x),
    "no_shared_expert": routed,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_the_shared_expert_moves_or_the_pass_declines(name, monkeypatch):
    model = tiny_model("glm4_moe_lite")
    monkeypatch.setattr(type(model.model.layers[1].mlp), "forward", FORWARDS[name])
    only_moe = {"multi_stream_moe": {"enabled": True}}
    graph, report = build_graph(model, capability=(9, 0), transforms=only_moe)
    if name == "no_shared_expert":
        assert "no shared expert" in report["multi_stream_moe"].declined[0].reason
        assert side_branches(graph) == []
    else:
        ((side, main),) = side_branches(graph)
        assert side == ["mlp.shared_experts", "mlp.shared_experts.down_proj"]
        assert main[0] == "mlp.experts" and not any("shared" in module for module in main)
    with Exporter(model).deploy(transforms=STREAMS) as llm:
        assert_serves(llm, model)


def test_a_gated_shared_expert_moves_whole():
    graph, _ = build_graph(tiny_model("qwen2_moe"), capability=(9, 0), transforms=STREAMS)
    side, main = side_branches(graph)[0]
    assert {"mlp.shared_expert.down_proj", "mlp.shared_expert_gate"} < set(side)
    assert main == ["mlp.experts"]


@pytest.mark.parametrize(
    ("model_type", "queries"),
    [("glm4_moe_lite", ["q_a_proj", "q_b_proj"]), ("deepseek_v2", ["q_proj"])],
)
def test_the_latent_branch_runs_beside_the_queries_and_is_not_fused_with_them(model_type, queries):
    graph, _ = build_graph(tiny_model(model_type), capability=(9, 0), transforms=STREAMS)
    side, main = side_branches(graph)[0]
    assert side == ["self_attn.kv_a_proj_with_mqa"]
    assert main == [f"self_attn.{name}" for name in queries]


def test_inputs_outlive_their_branch_and_no_kernel_chains_across_a_fork_or_a_join():
    transforms = STREAMS | {"fold_mla_prologue": {"enabled": False}}  # so there are several
    graph, _ = build_graph(tiny_model("deepseek_v3"), capability=(9, 0), transforms=transforms)
    nodes = [node for node in graph.graph.nodes if not is_view(node)]
    enters, waits = ([n for n in nodes if op_name(n).startswith(p)] for p in ("enter_", "wait_"))
    assert len(enters) == len(waits) == 3
    for enter, wait in zip(enters, waits, strict=True):
        assert enter < wait and enter.args[1] == wait.args[2]
    for node, following in itertools.pairwise(nodes):
        assert not (op_name(node).endswith("_side_stream") and following.kwargs.get("pdl"))
