"""Mixtures of experts and MLA as whole models, in float32 on the CPU."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import CheckpointError, auto_deploy, build_graph
from autodeploy.custom_ops import expert_linear
from autodeploy.graph.nodes import op_name
from tests.models import (
    LATENT_FAMILIES,
    MOE_FAMILIES,
    SMALL,
    STREAMS,
    Exporter,
    assert_matches,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    taking_every_expert,
    tiny_model,
)
from tests.yardstick import assert_within_yardstick

GLM = Path(__file__).parents[1] / "benchmarks" / "models" / "glm-4.7-flash"


@pytest.mark.parametrize("model_type", MOE_FAMILIES)
def test_a_saved_checkpoint_matches_with_every_router_fused(model_type, tmp_path):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)  # for most types, one tensor for each expert
    with auto_deploy(tmp_path, device="cpu", **SMALL) as llm:
        assert_serves(llm, model)
        latent = model_type in LATENT_FAMILIES
        assert (
            llm.report["fuse_moe"].matches == llm.report["match_moe_pattern"].matches == 2 - latent
        )
        assert llm.report["insert_cached_mla_attention"].matches == 2 * latent
        assert llm.report["fold_mla_prologue"].matches == 4 * latent
        assert llm.report["fold_shared_expert"].matches == latent


@pytest.mark.parametrize("model_type", LATENT_FAMILIES)
def test_latent_attention_reuses_prefixes(model_type):
    with exported(model_type).deploy() as llm:
        llm.generate(random_prompts(30)[0][:22], greedy(1))
        (result,) = llm.generate(random_prompts(30), greedy(logprobs=5))
    assert result.num_cached_tokens == 20
    assert_matches(exported(model_type).model, result)


@pytest.mark.parametrize("model_type", MOE_FAMILIES)
def test_bfloat16_meets_the_yardstick_where_no_choice_can_flip(model_type):
    model = taking_every_expert(model_type).bfloat16()
    with auto_deploy(model, device="cpu", dtype="bfloat16", **SMALL) as llm:
        assert_within_yardstick(llm, model, [random_prompts(1, 7, 20, 33, 50, seed=1)])


@pytest.mark.parametrize("model_type", ["deepseek_v3", "glm4_moe_lite"])
def test_a_routers_correction_stays_in_float32(model_type, tmp_path):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    with auto_deploy(tmp_path, device="cpu", dtype="bfloat16", **SMALL) as llm:
        (kept,) = (weight for name, weight in llm.graph.named_buffers() if "correction" in name)
    torch.testing.assert_close(kept, model.model.layers[1].mlp.gate.e_score_correction_bias)


def test_only_the_multi_token_prediction_layers_are_ignored(tmp_path):
    model, path = (
        tiny_model("deepseek_v3", num_nextn_predict_layers=1),
        tmp_path / "model.safetensors",
    )
    model.save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(1)}, path)
    with auto_deploy(tmp_path, device="cpu", **SMALL) as llm:
        assert_serves(llm, model)
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.ones(1)}, path)
    with pytest.raises(CheckpointError, match=r"layers\.3\.eh_proj\.weight has no place"):
        auto_deploy(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}),
    ],
)
def test_a_shared_expert_of_no_width(model_type, changes):
    model = tiny_model(model_type, **changes)
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)


def test_a_shared_expert_is_not_folded_behind_experts_that_the_router_lacks():
    model = tiny_model("glm4_moe_lite")
    gate = model.model.layers[1].mlp.gate
    gate.weight, gate.num_experts = torch.nn.Parameter(gate.weight[:8], False), 8
    gate.e_score_correction_bias = gate.e_score_correction_bias[:8]
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)
        assert "one output for each" in llm.report["fold_shared_expert"].declined[0].reason


def test_latent_attention_that_is_not_recognised_says_so():
    with exported("deepseek_v3").deploy(
        transforms={"match_rope_pattern": {"enabled": False}}
    ) as llm:
        declined = llm.report["insert_cached_mla_attention"].declined
    assert ["share an expansion" in site.reason for site in declined] == [True, True]


@pytest.mark.parametrize("model_type", ["glm4_moe_lite", "qwen3_moe"])
def test_in_place_routers_and_keys_need_no_slow_functionalization(model_type, monkeypatch):
    monkeypatch.delattr("torch.export.ExportedProgram.run_decompositions")
    assert Exporter(tiny_model(model_type), torch.bfloat16).exported.graph.graph.find_nodes(
        op="call_function", target=expert_linear
    )


def test_the_graph_does_not_grow_with_the_number_of_experts():
    few, many = (Exporter(tiny_model("qwen3_moe", num_experts=n)).exported.graph for n in (4, 64))
    assert len(few.graph.nodes) == len(many.graph.nodes)


@pytest.mark.slow
def test_glm_caches_576_values_a_token_and_layer_and_both_stream_passes_match():
    pytest.importorskip("triton")
    graph, report = build_graph(GLM, capability=(9, 0), transforms=STREAMS)
    sites = graph.meta["attention_sites"]
    assert [math.prod(site.page_shape(32)) / 32 for site in sites] == [576] * 47
    assert (report["multi_stream_moe"].matches, report["multi_stream_mla_attn"].matches) == (46, 47)
    assert (report["schedule_streams"].matches, report["fuse_gemms"].matches) == (46 + 47, 0)


def test_the_allocated_cache_holds_only_latents_and_rotary_keys():
    with exported("glm4_moe_lite").deploy() as llm:
        assert [cache[0].numel() for cache in llm.engine.runner.caches] == [4 * (32 + 8)] * 2


def test_halves_rope_in_latent_attention():
    model = tiny_model(
        "deepseek_v3", rope_interleave=False, attention_bias=True, n_shared_experts=2
    )
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)
        assert llm.report["fold_mla_prologue"].matches == 4
        assert "another size" in llm.report["fold_shared_expert"].declined[0].reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: weights.clamp(max=1e9), "uses `clamp`"),
        (lambda weights: weights * weights, "not softmax or sigmoid"),
        (lambda weights: weights + 1e-6, "not softmax or sigmoid"),
    ],
)
def test_an_unusual_router_stays_in_the_graph(change, reason):
    model = tiny_model("qwen3_moe")
    model.model.layers[0].mlp.gate.register_forward_hook(
        lambda module, inputs, out: (out[0], change(out[1]), out[2])
    )
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)
        (site,) = llm.report["fuse_moe"].declined
        assert reason in site.reason and llm.report["fuse_moe"].matches == 1


@pytest.mark.parametrize(
    ("activation", "fused"), [("relu2", True), ("gelu", True), ("tanh", False)]
)
def test_ungated_experts(activation, fused):
    model = tiny_model("qwen3_moe", hidden_act=activation, num_hidden_layers=1)
    experts = model.model.layers[0].mlp.experts
    experts.has_gate, experts.up_proj = (
        False,
        torch.nn.Parameter(experts.gate_up_proj[:, :48], False),
    )
    del experts.gate_up_proj
    model.config._experts_implementation = "batched_mm"  # transformers' own ungated path
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)
        assert ("moe" in map(op_name, llm.graph.graph.nodes)) == fused
        assert len(llm.report["match_moe_pattern"].declined) == 1 - fused


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (None, "has no tensor {}"),
        (torch.zeros(5, 64), r"{} of shape \[5, 64\] cannot be merged"),
        (torch.zeros(48, 64).to(torch.float8_e4m3fn), "{} is stored as"),
    ],
)
def test_a_wrong_expert_tensor_is_named(tmp_path, replacement, message):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    name, path = "model.layers.1.mlp.experts.11.up_proj.weight", tmp_path / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items() if key != name}
    save_file(tensors | ({} if replacement is None else {name: replacement}), path)
    with pytest.raises(CheckpointError, match=message.format(name)):
        auto_deploy(tmp_path, device="cpu")
