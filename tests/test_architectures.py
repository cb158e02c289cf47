"""Whole models against transformers, in float32 on the CPU."""

import pytest
import torch

from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Support
from autodeploy.transforms.registry import available_passes
from tests.models import (
    LATENT_FAMILIES,
    STREAMS,
    Exporter,
    assert_matches,
    assert_serves,
    exported,
    greedy,
    random_prompts,
    tiny_model,
)

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3"]
OPTIONAL = [name for name in Layers().merged["transforms"] if not available_passes()[name].required]


@pytest.mark.parametrize("model_type", [*FAMILIES, *LATENT_FAMILIES, "qwen2_moe", "gpt_oss"])
def test_alone_and_in_a_mixed_batch_with_each_optional_pass_off(model_type, subtests):
    exporter = exported(model_type)
    variants = [{}, {"select_kernels": {"references": True}}]
    variants += [{name: {"enabled": False}} for name in OPTIONAL]
    variants += [{name: {"enabled": False} for name in OPTIONAL}]
    if model_type in LATENT_FAMILIES:
        variants += [STREAMS | {name: {"enabled": False}} for name in OPTIONAL]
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
def test_compile_backends(backend):
    exporter = exported("gemma2")  # its final softcap is left to aten
    with exporter.deploy(compile_backend=backend) as llm:
        assert_serves(llm, exporter.model)
        assert (llm.report["compile_model"].matches > 0) == (backend != "torch-simple")


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text", "glm4_moe_lite", "gpt_oss"])
def test_the_gpu_graph_runs_in_the_interpreter(interpreter, monkeypatch, model_type):
    monkeypatch.setattr(Support, "objection", lambda *arguments: None)  # so Triton comes first
    exporter = exported(model_type)
    with exporter.deploy() as llm, torch.no_grad():
        assert llm.graph.meta["attention_backend"].name == "triton"
        for prompts in (random_prompts(19, 3), random_prompts(1)):
            for result in llm.generate(prompts, greedy(2, logprobs=5)):
                assert_matches(exporter.model, result)
