import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from autodeploy import CheckpointError, ConfigError, auto_deploy, deploy, profile, verify
from autodeploy.checkpoint.files import locate
from autodeploy.checkpoint.recipes import Stored
from autodeploy.custom_ops import linear, onednn
from autodeploy.custom_ops.backends import torch_backend
from autodeploy.custom_ops.registry import OPS, Implementation, Support
from autodeploy.debug.requests import Script, Stepper
from autodeploy.formats import Format, Quantized
from tests.models import PARTICULARS, SMALL, tiny_model
from tests.quantization.fixtures import CHECKPOINTS

FAULTS = Path(__file__).with_name("faults.py")
PHASES = ["prefill", "decode", "mixed batch"]


def planted(name, **place):
    return {"device": "cpu", "plugins": [FAULTS], "transforms": {name: place}}


def failures(result):
    return [check.name for check in result.checks if not check.passed]


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2", *PARTICULARS])
@pytest.mark.slow
def test_every_tiny_model_passes(saved, model_type):
    result = verify(saved(model_type), device="cpu", tolerance=1e-4)
    assert result.passed and result.culprit is None, result
    assert [check.name for check in result.checks] == PHASES


def test_the_phases_are_what_their_names_say(saved, monkeypatch):
    steps, counts = Stepper.steps, []

    def watched(self, requests):
        counts.append([])
        for step in steps(self, requests):
            counts[-1].append([(work.start, work.end - work.start) for work in step[0]])
            yield step

    monkeypatch.setattr(Stepper, "steps", watched)
    assert verify(saved(), device="cpu", prompt_tokens=200)
    prefill, decode, mixed = counts
    assert prefill == [[(0, 200)]]
    assert decode[1:] == [[(position, 1)] for position in range(19, 51)]
    assert mixed[3] == [(201, 1), (9, 1), (3, 1), (13, 22), (0, 33)]


@pytest.mark.parametrize(
    ("name", "place", "module", "op", "phases"),
    [
        ("wrong_epsilon", {"after": "match_rope_pattern"}, "1.post_attention", "rms_norm", PHASES),
        ("shared_cache", {}, "0.self_attn", "paged_attention", PHASES[1:]),
        ("wrong_gelu", {"after": "fuse_swiglu"}, "1.mlp", "linear", PHASES),
        ("rounded_weight", {}, "1.mlp", "linear", PHASES),
        ("wrong_offset", {}, "1.self_attn", "linear", PHASES),
        ("crash", {"after": "fuse_swiglu"}, "1.mlp", "one_token_only", PHASES),
        ("wrong_dtype", {"after": "fuse_swiglu"}, "1.mlp", "widen", PHASES),
    ],
)
def test_a_wrong_pass_in_any_stage_is_named_with_its_node(saved, name, place, module, op, phases):
    result = verify(saved(), **planted(name, **place))
    assert failures(result) == phases and not result
    assert result.culprit.pass_name == name
    assert result.culprit.module.startswith(f"model.layers.{module}")
    assert f"= {op}" in result.culprit.call and "modeling_llama.py" in result.culprit.source
    assert result.culprit.finding.startswith("it raises") == (name in ("crash", "wrong_dtype"))


def test_an_op_that_raises_is_named_when_kernels_are_checked_too(saved):
    fault = planted("crash", after="fuse_swiglu")
    result = verify(saved(), kv_cache_config={"dtype": "fp8"}, **fault)
    assert failures(result) == [*PHASES, "one_token_only: reference"]
    assert result.culprit.pass_name == "crash"


def test_a_fault_in_16_bits_is_located_in_float32(saved):
    result = verify(saved(), dtype="bfloat16", **planted("wrong_gelu", after="fuse_swiglu"))
    assert failures(result) == PHASES
    assert (result.culprit.pass_name, result.culprit.module) == ("wrong_gelu", "model.layers.1.mlp")


def test_a_weight_that_loads_wrongly_is_located_against_transformers(saved, monkeypatch):
    def fill(self, out, tensors):
        out.copy_(tensors[self.name] * (1.01 if "1.mlp.up_proj" in self.name else 1))

    monkeypatch.setattr(Stored, "fill", fill)
    culprit = verify(saved(), device="cpu").culprit
    assert (culprit.pass_name, culprit.module) == ("export", "model.layers.1.mlp.up_proj")


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("mixtral", "bfloat16")]
)
def test_a_kernel_that_is_wrong_for_one_token_in_one_dtype(saved, monkeypatch, model_type, dtype):
    right, error = torch_backend.paged_attention, 1.003 if dtype == "float32" else 1.1

    @functools.wraps(right)
    def paged_attention(q, *others, **keywords):
        out = right(q, *others, **keywords)
        return out * error if q.shape[1] == 1 and q.dtype == getattr(torch, dtype) else out

    monkeypatch.setattr(torch_backend, "paged_attention", paged_attention)
    result = verify(saved(model_type), device="cpu", dtype=dtype)
    assert ("decode" if model_type == "llama" else "paged_attention: torch") in failures(result)
    assert result.culprit.pass_name == "select_kernels"
    assert result.culprit.module == "model.layers.0.self_attn"
    assert "the torch kernel of `paged_attention`" in result.culprit.finding


def test_an_earlier_run_leaves_nothing_in_the_cache(saved, monkeypatch):
    right, writes = torch_backend.paged_attention, [True]

    @functools.wraps(right)
    def paged_attention(q, k, v, cache, *others, **keywords):
        return right(q, k, v, cache if writes else cache.clone(), *others, **keywords)

    monkeypatch.setattr(torch_backend, "paged_attention", paged_attention)
    requests = [Script(100, 32).request(5, decodes=1)]
    with auto_deploy(saved(), device="cpu", kv_cache_config={"max_tokens": 32}) as llm:
        before = Stepper(llm).logits(requests)
        writes.clear()
        assert not torch.allclose(Stepper(llm).logits(requests), before)


@pytest.mark.parametrize("tool", [verify, profile])
def test_a_prompt_that_the_cache_cannot_hold_is_refused(saved, monkeypatch, tool):
    plan = deploy.plan_memory
    monkeypatch.setattr(deploy, "plan_memory", lambda *given: replace(plan(*given), pages=2))
    with pytest.raises(ConfigError, match=r"no room for so long a prompt.*\(64 tokens\)"):
        tool(saved(), device="cpu")


def test_fp8_inputs_excuse_no_error_in_a_small_batch(monkeypatch):
    @functools.wraps(linear)
    def wrong(x, weight, **parts):
        is_hit = isinstance(weight, Quantized) and x.itemsize == 2 and 1 < x.shape[1] <= 8
        return linear(x * 1.05 if is_hit else x, weight, **parts)

    kernel = Implementation("onednn", onednn.__name__)  # for any weight
    monkeypatch.setitem(OPS, linear, replace(OPS[linear], implementations=(kernel,)))
    monkeypatch.setattr(onednn, "linear", wrong)
    monkeypatch.setattr(Format, "fp8_inputs", True)  # as on a GPU
    result = verify(CHECKPOINTS / "modelopt-fp8", device="cpu", dtype="bfloat16", layers=1)
    assert failures(result) == ["linear: onednn"]


def test_a_wrong_triton_kernel_is_named(saved, interpreter, monkeypatch):
    from autodeploy.custom_ops.kernels import norm

    def objection(support, target, arguments):  # Triton for the norms alone, which is quick
        return None if support.device != "cuda" or list(arguments) == ["x", "norm"] else "no"

    def rms_norm(x, norm, pdl=False):
        return right(x, norm._replace(eps=0.01))

    right = norm.rms_norm
    monkeypatch.setattr(Support, "objection", objection)
    monkeypatch.setattr(norm, "rms_norm", rms_norm)
    culprit = verify(
        saved(), device="cpu", max_seq_len=4, transforms={"fold_norm": {"enabled": False}}
    ).culprit
    assert (culprit.pass_name, culprit.module) == (
        "select_kernels",
        "model.layers.0.input_layernorm",
    )
    assert "the triton kernel of `rms_norm`" in culprit.finding


def test_experts_in_16_bits_are_judged_whole_in_float32_and_then_by_kernel(saved):
    result = verify(saved("mixtral"), device="cpu", dtype="bfloat16")
    assert result.passed, result
    assert [check.name for check in result.checks] == [*PHASES, "paged_attention: torch"]


@pytest.mark.parametrize("settings", [SMALL, {"max_batch_size": 1}, {"dtype": "bfloat16"}])
def test_other_settings_pass(saved, settings):
    assert verify(saved(), settings, device="cpu")


def test_a_model_object_is_left_as_it_was():
    model = tiny_model(num_hidden_layers=1)
    assert verify(model, device="cpu", dtype="bfloat16")
    assert model.dtype == torch.float32 and not any(m._forward_hooks for m in model.modules())


def test_a_layer_limit_reads_only_those_layers(saved):
    broken = tiny_model("gemma3_text")
    broken.model.layers[1].mlp.up_proj.weight.fill_(torch.nan)
    broken.save_pretrained(folder := saved("gemma3_text") + "-broken")
    assert verify(folder, device="cpu", layers=1)
    with pytest.raises(ConfigError, match="at least 1"):
        verify(folder, layers=0)


def test_a_model_that_does_not_fit_in_float32_is_refused_before_it_loads(saved, monkeypatch):
    monkeypatch.setattr("autodeploy.debug.verification.available_memory", lambda device: 300_000)
    with pytest.raises(ConfigError, match=r"takes 37\d.* KiB, and cpu has 293 KiB .*--layers"):
        verify(saved(), device="cpu", dtype="bfloat16")


def test_it_says_what_it_left_out(saved):
    result = verify(saved(), device="cpu", layers=9, prompt_tokens=9, max_seq_len=4)
    assert result.notes == ["The prompts are cut at max_seq_len, 4 tokens."]
    result = verify(saved("mistral"), device="cpu", layers=1, model_kwargs={"sliding_window": 200})
    assert "cut after 1 layers" in result.notes[0] and "window of 200" in result.notes[1]


def test_a_bare_config_is_verified_on_the_same_random_weights(tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    result = verify(tmp_path, device="cpu", dtype="bfloat16", layers=1, skip_loading_weights=True)
    assert result.passed and "random" in str(result)
    assert all(0 < check.allowed < 0.02 for check in result.checks)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("modelopt-mixed", {}),
        ("mxfp4-moe", {"dtype": "bfloat16"}),
        ("gptq-reordered", {"dtype": "bfloat16"}),
        ("ct-nvfp4", {"skip_loading_weights": True}),
    ],
)
def test_quantized_checkpoints_pass(name, settings):
    result = verify(CHECKPOINTS / name, settings, device="cpu")
    assert result.passed and "Both hold the same" in str(result), result


def test_rounding_that_was_asked_for_is_no_fault_and_hides_none(saved):
    rounding = {"quantization": "fp8", "kv_cache_config": {"dtype": "fp8"}}
    result = verify(saved("gpt2"), rounding, device="cpu")
    assert result.passed and "paged_attention: torch" in str(result), result
    culprit = verify(saved(), rounding, **planted("wrong_epsilon")).culprit
    assert culprit.pass_name == "wrong_epsilon" and "layers.1.post_attention" in culprit.module


def test_the_command_exits_1_and_prints_json(saved, run):
    assert run("verify", saved())[0] == 0
    fault = "--set", f"plugins=[{FAULTS}]", "--set", "transforms.wrong_offset={}"
    status, printed = run("verify", saved(), "--json", *fault)
    result = json.loads(printed)
    assert (status, result["passed"], result["culprit"]["pass_name"]) == (1, False, "wrong_offset")


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_smollm2(dtype):
    try:
        locate(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    except CheckpointError:
        pytest.skip("SmolLM2 cannot be downloaded")
    result = verify(name, device="cpu", dtype=dtype)
    assert result.passed, result


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3", "glm4_moe_lite", "fp8"])
def test_on_a_gpu(saved, model_type):
    graphs = {"cuda_graph_config": {"batch_sizes": [1, 8], "token_counts": [128]}}
    folder = CHECKPOINTS / "modelopt-fp8" if model_type == "fp8" else saved(model_type)
    print(result := verify(folder, graphs))
    assert result.passed
    if model_type == "qwen3":
        fault = planted("wrong_gelu", after="fuse_swiglu") | {"device": "cuda"}
        assert verify(saved(model_type), [graphs, fault]).culprit.pass_name == "wrong_gelu"
