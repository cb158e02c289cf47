"""Whole models against transformers, in float32 on the CPU."""

import copy
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from autodeploy import auto_deploy
from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Support
from autodeploy.export.skeleton import build_skeleton
from autodeploy.transforms.registry import available_passes
from tests import sweep
from tests.models import (
    LATENT_FAMILIES,
    SIZES,
    SMALL,
    STREAMS,
    Exporter,
    assert_matches,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    sensitive,
    tiny_model,
)
from tests.tiny import TYPES, build, exported_type

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3"]
OPTIONAL = [name for name in Layers().merged["transforms"] if not available_passes()[name].required]


@pytest.mark.parametrize("model_type", [*FAMILIES, *LATENT_FAMILIES, "qwen2_moe", "gpt_oss"])
@pytest.mark.slow
def test_alone_and_in_a_mixed_batch_with_each_optional_pass_off(model_type, subtests):
    exporter = exported(model_type)
    variants = [{}, {"select_kernels": {"references": True}}]
    with exporter.deploy() as llm:  # switching off a pass that matches nothing changes nothing
        fired = [name for name in OPTIONAL if llm.report[name].matches]
    variants += [{name: {"enabled": False}} for name in fired]
    variants += [{name: {"enabled": False} for name in OPTIONAL}]
    if model_type in LATENT_FAMILIES:
        variants += [STREAMS | {name: {"enabled": False}} for name in fired]
    for transforms in variants:
        with subtests.test(str(transforms)), exporter.deploy(transforms=transforms) as llm:
            assert_serves(llm, exporter.model)
            (alone,) = llm.generate(random_prompts(13, seed=1), greedy(logprobs=5))
            assert_matches(exporter.model, alone)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_arithmetic_is_left_to_aten_in_the_layers(model_type):
    with exported(model_type).deploy() as llm:
        names = [getattr(node.target, "__name__", "") for node in llm.graph.graph.nodes]
        assert not any(entry.declined for entry in llm.report.values())
    first, last = names.index("linear"), len(names) - names[::-1].index("linear")
    views = {"slice.Tensor", "reshape.default", "getitem", "select_rows"}
    norms = {"rms_norm", "add_rms_norm"} if "gemma" in model_type else set()
    assert set(names[first:last]) - views - norms == {"linear", "paged_attention"}
    assert (names.count("linear"), names.count("paged_attention")) == (2 * 4 + 1, 2)


@pytest.mark.parametrize(
    ("model_type", "changes", "ropes"),
    [
        ("gpt2", {"head_dim": ...}, 0),
        ("glm4", {"partial_rotary_factor": 0.5}, 2),  # interleaved and partial
        ("cohere", {}, 2),  # interleaved, with attention beside the MLP
        ("olmo2", {}, 2),  # norms over all heads, and after each block
        ("gpt_neox", {"head_dim": ...}, 2),  # one QKV weight, ordered by head
        (
            "llama4_text",
            {
                "moe_layers": [],
                "attention_chunk_size": 8,
                "no_rope_layers": [1, 0],
                "floor_scale": 4,
                "intermediate_size_mlp": 96,
                "use_qk_norm": False,
            },
            1,
        ),
    ],
)
def test_other_structures(model_type, changes, ropes):
    model = tiny_model(model_type, **changes)
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)
        assert llm.report["fold_rope"].matches == ropes


@pytest.mark.parametrize("backend", ["torch-simple", "torch-compile", "torch-opt"])
@pytest.mark.slow
def test_compile_backends(backend):
    exporter = exported("gemma2")  # its final softcap is left to aten
    with exporter.deploy(compile_backend=backend) as llm:
        assert_serves(llm, exporter.model)
        assert (llm.report["compile_model"].matches > 0) == (backend != "torch-simple")


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "glm4_moe_lite", "gpt_oss"])
@pytest.mark.slow
def test_the_gpu_graph_runs_in_the_interpreter(interpreter, monkeypatch, model_type):
    monkeypatch.setattr(Support, "objection", lambda *arguments: None)  # so Triton comes first
    exporter = exported(model_type)
    with exporter.deploy() as llm, torch.no_grad():
        assert llm.graph.meta["attention_backend"].name == "triton"
        for prompts in (random_prompts(19, 3), random_prompts(1)):
            for result in llm.generate(prompts, greedy(2, logprobs=5)):
                assert_matches(exporter.model, result)


def test_layers_that_share_keys_and_values_share_a_cache():
    exporter = exported_type("gemma4_unified_text")
    with exporter.deploy() as llm:
        assert [site.head_dim for site in llm.graph.meta["attention_sites"]] == [16, 32]
        assert llm.report["insert_cached_attention"].matches == 4
        assert_serves(llm, exporter.model)


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("qwen3_5", TYPES["qwen3_5"]),  # which transformers also builds without its vision tower
        ("mistral3", {"text_config": SIZES, "vision_config": SIZES | {"num_hidden_layers": 1}}),
    ],
)
def test_the_text_decoder_of_a_multimodal_checkpoint(tmp_path, model_type, arguments):
    config = AutoConfig.for_model(model_type, **copy.deepcopy(arguments))
    model = sensitive(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path)
    with auto_deploy(tmp_path, SMALL, device="cpu") as llm:
        assert not any("vis" in name for name, _ in llm.graph.named_buffers())
        assert_serves(llm, model, lengths=(1, 20))


def test_the_sweep_tells_served_refused_and_wrong_apart(monkeypatch):
    split = sweep.judge("hrm_text", "cpu")  # its stored weights are split
    assert split.status == "served", split.detail
    assert sweep.judge("cpmant", "cpu").status == "refused"
    monkeypatch.setattr("autodeploy.export.masks.Probe.classify", lambda *arguments: (None, None))
    assert sweep.judge("mistral", "cpu").status == "WRONG"


@pytest.mark.parametrize("model_type", ["xglm", "llama"])
def test_a_float32_object_has_the_buffers_of_a_model_built_in_bfloat16(model_type):
    model = build(model_type)
    checkpoint = Exporter(model, torch.bfloat16).checkpoint
    dtypes = {
        buffer.dtype for buffer in build_skeleton(checkpoint, torch.bfloat16, False).buffers()
    }
    assert dtypes == {torch.bfloat16 if model_type == "xglm" else torch.float32}  # RoPE's
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}


def test_compressed_keys_are_refused_with_a_cause():
    outcome = sweep.judge("deepseek_v4", "cpu")
    assert outcome.status == "refused"
    assert re.search(
        "compressor: .*(groups of tokens that overlap|number of tokens)", outcome.detail
    )
