"""Each producer's checkpoints against transformers running the dequantized weights."""

import numpy as np
import pytest
import torch

from autodeploy import auto_deploy, build_graph
from autodeploy.custom_ops.registry import Support
from autodeploy.formats.codes import to_e4m3
from tests.checkpoint.test_loading import edit_config
from tests.models import (
    SMALL,
    assert_matches,
    assert_serves,
    greedy,
    random_prompts,
    relative_error,
)
from tests.quantization.fixtures import (
    CHECKPOINTS,
    NAMES,
    PROBE,
    copy_of,
    dequantized_model,
    formats,
)
from tests.yardstick import assert_within_yardstick, record_logits


def deploy(name, device, dtype="float32", **settings):
    cache = {"tokens_per_block": 4, "dtype": dtype, "max_tokens": 1024}
    settings = SMALL | {"kv_cache_config": cache} | settings
    return auto_deploy(CHECKPOINTS / name, device=device, dtype=dtype, **settings)


def held_bytes(graph):
    return sum(node.meta["recipe"].nbytes for node in graph.graph.find_nodes(op="get_attr"))


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_those_that_the_producers_library_dequantizes(name):
    logits = dequantized_model(CHECKPOINTS / name)(torch.tensor([PROBE])).logits[0]
    expected = torch.from_numpy(np.load(CHECKPOINTS / name / "logits.npy"))
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", NAMES)
def test_float32_matches_transformers_and_the_weights_stay_quantized(name, device):
    model = dequantized_model(CHECKPOINTS / name)
    with deploy(name, device) as llm:
        assert_serves(llm, model)
        assert_serves(llm, model, lengths=[21])
        *layers, head = formats(llm)
        assert head is None and (layers == [None, None, "mxfp4", "mxfp4"] or all(layers))
        assert not llm.report["keep_weights_quantized"].declined
        if device == "cuda":
            notes = llm.report["select_kernels"].notes
            assert not any(note.startswith(("linear: ref", "moe: ref")) for note in notes)
            assert llm.engine.runner.graphs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ("modelopt-mixed", "ct-fp8-blocks", "gptq-reordered")),
        *((name, "bfloat16") for name in ("ct-nvfp4-mla", "mxfp4-moe", "ct-fp8-rows-moe")),
        ("awq-moe", "float16"),
    ],
)
def test_16_bits_meet_the_yardstick_where_no_choice_can_flip(tmp_path, name, dtype):
    edit_config(folder := copy_of(name, tmp_path), num_experts_per_tok=4)
    model = dequantized_model(folder).to("cuda", getattr(torch, dtype))
    weight_only = {"keep_weights_quantized": {"fp8_inputs": False}}
    with deploy(folder, "cuda", dtype, transforms=weight_only) as llm:
        prompts = random_prompts(9, vocab=32), random_prompts(1, 7, 20, 33, vocab=32, seed=1)
        assert_within_yardstick(llm, model, prompts, 24, dequantized_model(folder))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["modelopt-fp8", "ct-fp8-rows-moe", "block-fp8"])
def test_fp8_tensor_cores_cost_what_rounding_each_input_in_transformers_costs(tmp_path, name):
    def round_inputs(module, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True) / 448
        return to_e4m3(inputs[0] / scale).float() * scale, *inputs[1:]

    edit_config(folder := copy_of(name, tmp_path), num_experts_per_tok=4)
    prompts = [p for n in (100, 230) for p in random_prompts(*[n] * 8, vocab=32, seed=n)]
    with deploy(folder, "cuda", "bfloat16", max_num_tokens=256) as llm:
        recorded = record_logits(llm)
        for prompt in prompts:
            llm.generate(prompt, greedy(1))
    model = dequantized_model(folder)
    ours = torch.stack([recorded[tuple(p), len(p) - 1] for p in prompts]).cpu()
    exact = torch.cat([model(torch.tensor([p])).logits[:, -1] for p in prompts])
    for key, module in model.named_modules():
        if key.endswith(("_proj", "experts")):
            module.register_forward_pre_hook(round_inputs)
    theirs = torch.cat([model(torch.tensor([p])).logits[:, -1] for p in prompts])
    errors = [relative_error(logits, exact) for logits in (ours, theirs)]
    print(f"error {errors[0]:.4f}, transformers' {errors[1]:.4f}")
    assert 0.4 * errors[1] < errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("name", ["ct-nvfp4-mla", "gptq-reordered"])
def test_the_gpu_graph_runs_in_the_interpreter(interpreter, monkeypatch, name):
    monkeypatch.setattr(Support, "objection", lambda *arguments: None)  # so Triton comes first
    with deploy(name, "cpu") as llm:
        (result,) = llm.generate(PROBE[:5], greedy(2, logprobs=5))
    assert_matches(dequantized_model(CHECKPOINTS / name), result)


@pytest.mark.parametrize(
    ("name", "off"),
    [
        ("block-fp8-mla", ["keep_weights_quantized"]),
        ("block-fp8-mla", ["match_linear_pattern", "match_moe_pattern"]),
        ("mxfp4-moe", ["match_moe_pattern"]),
        ("ct-nvfp4", ["match_nvfp4_swiglu_pattern", "fuse_gemms"]),
        ("ct-nvfp4", ["fuse_nvfp4_swiglu"]),
    ],
)
def test_passes_can_be_switched_off(name, off):
    with deploy(name, "cpu", transforms={key: {"enabled": False} for key in off}) as llm:
        assert_serves(llm, dequantized_model(CHECKPOINTS / name))
        assert llm.report["fuse_nvfp4_swiglu"].matches == 0


@pytest.mark.parametrize(
    "name", ["modelopt-mixed", "ct-nvfp4-mla", "mxfp4-moe", "awq-moe", "block-fp8"]
)
def test_a_config_alone_gives_the_weights_their_size(name):
    graph, _ = build_graph(CHECKPOINTS / name, device="cpu")
    with deploy(name, "cpu") as llm:
        assert held_bytes(graph) == held_bytes(llm.graph)
    with deploy(name, "cpu", skip_loading_weights=True) as llm:
        assert len(llm.generate(PROBE, greedy(2))[0].outputs[0].token_ids) == 2
