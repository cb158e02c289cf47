"""Mixtures of experts, MLA and side streams on a GPU.

Rounding flips a router's choices, so whole MoE models are judged in float32. In 16 bits their
kernels are judged one by one in `tests/custom_ops`.
"""

import itertools
import json

import pytest
import torch

from autodeploy import SamplingParams, auto_deploy
from tests.gpu.test_full_size import FEW_GRAPHS, MODELS
from tests.models import (
    MOE_FAMILIES,
    SMALL,
    STREAMS,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    taking_every_expert,
    tiny_model,
)
from tests.yardstick import assert_within_yardstick, record_logits

pytestmark = pytest.mark.gpu

SHORT_GLM = {"skip_loading_weights": True, "model_kwargs": {"num_hidden_layers": 4}, **FEW_GRAPHS}


@pytest.mark.parametrize("model_type", MOE_FAMILIES)
def test_float32_matches_transformers(model_type):
    exporter = exported(model_type)
    with exporter.deploy("cuda") as llm:
        assert any(note.startswith("moe: triton") for note in llm.report["select_kernels"].notes)
        assert llm.graph.meta["attention_backend"].name == "triton" and llm.engine.runner.graphs
        assert_serves(llm, exporter.model)
        assert_serves(llm, exporter.model, lengths=[21])
        assert_serves(llm, exporter.model, lengths=[3, 30])


@pytest.mark.parametrize(
    ("transforms", "graphs"),
    [
        (STREAMS, True),
        ({"fuse_moe": {"enabled": False}}, True),
        ({"match_moe_pattern": {"enabled": False}}, False),
    ],
    ids=["streams", "router_in_the_graph", "unmatched_experts"],
)
def test_other_pipelines_in_float32(transforms, graphs):
    exporter = exported("glm4_moe_lite")
    with exporter.deploy("cuda", transforms=transforms) as llm:
        assert bool(llm.engine.runner.graphs) == graphs
        assert_serves(llm, exporter.model)
        assert_serves(llm, exporter.model, lengths=[21])


@pytest.mark.parametrize("model_type", ["glm4_moe_lite", "qwen2_moe", "gpt_oss"])
def test_bfloat16_meets_the_yardstick_where_no_choice_can_flip(model_type):
    model = taking_every_expert(model_type).to("cuda", torch.bfloat16)
    with auto_deploy(model, **SMALL) as llm:
        assert_within_yardstick(llm, model, [random_prompts(1, 7, 20, 33, 50, seed=1)])
        assert_within_yardstick(llm, model, [random_prompts(9)], new_tokens=24)


def test_latent_attention_meets_the_yardstick_in_bfloat16(backend):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 2}
    model = tiny_model("deepseek_v3", **sizes).to("cuda", torch.bfloat16)
    with auto_deploy(model, attn_backend=backend, **SMALL) as llm:
        assert llm.report["insert_cached_mla_attention"].matches == 2 and llm.engine.runner.graphs
        assert_within_yardstick(llm, model, [random_prompts(40), random_prompts(1, 7, 50, seed=1)])


@pytest.mark.parametrize(
    ("common", "switch"),
    [(STREAMS, "schedule_streams"), ({}, "enable_dependent_launch")],
    ids=["streams", "dependent_launch"],
)
def test_overlap_changes_no_bit_in_1000_steps(common, switch):
    def logits(enabled):
        transforms = common | {switch: {"enabled": enabled}}
        with auto_deploy(MODELS / "glm-4.7-flash", transforms=transforms, **SHORT_GLM) as llm:
            assert (llm.report[switch].matches > 0) == enabled
            recorded = record_logits(llm)
            params = SamplingParams(max_tokens=1001, temperature=1e4, seed=1, ignore_eos=True)
            llm.generate(random_prompts(27), params)
            llm.generate(random_prompts(5, 30, 300, seed=1), params)
        return recorded

    on, off = logits(True), logits(False)
    assert on.keys() == off.keys() and len(on) == 4 * 1001
    assert all(torch.equal(on[key], off[key]) and on[key].isfinite().all() for key in on)


@pytest.mark.parametrize("name", STREAMS)
def test_a_trace_shows_kernels_of_two_streams_at_once(name, tmp_path):
    # Without dependent launch, two kernels can only run at once if they are on different streams.
    transforms = {name: {"enabled": True}, "enable_dependent_launch": {"enabled": False}}
    with auto_deploy(MODELS / "glm-4.7-flash", transforms=transforms, **SHORT_GLM) as llm:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            llm.generate([5], greedy(20))
        sites = llm.report[name].matches
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = sorted((e["ts"], e["dur"], e["name"]) for e in events if e.get("cat") == "kernel")
    overlaps = [
        (first[2], second[2])
        for first, second in itertools.pairwise(kernels)
        if second[0] < first[0] + first[1] - 0.5  # microseconds
    ]
    print(f"{name}: {len(overlaps)} overlaps at {sites} sites in 20 steps: {set(overlaps)}")
    assert len(overlaps) >= sites * 15
