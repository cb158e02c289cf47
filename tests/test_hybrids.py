"""Models with recurrent layers, through the engine."""

import functools
import sys

import pytest
import torch

from autodeploy import ConfigError, UnsupportedModelError, verify
from autodeploy.custom_ops.registry import Support
from autodeploy.custom_ops.step import StepShape
from autodeploy.graph.nodes import is_view, op_name
from tests.models import Exporter, assert_matches, assert_serves, greedy, random_prompts
from tests.tiny import build, exported_type

HYBRIDS = ["nemotron_h", "qwen3_5_text", "kimi_linear", "jamba", "lfm2", "mamba2"]
OPTIONAL = ["match_gated_rmsnorm_pattern", "fold_delta_gates", "precompute_weights"]


def prompts(*lengths, seed=0):
    return random_prompts(*lengths, vocab=256, seed=seed)


def with_nan_states(llm):
    for state in llm.engine.runner.states:
        state.fill_(torch.nan)
    return llm


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_packed_and_chunked_with_more_requests_than_slots(model_type, fused):
    exporter = exported_type(model_type)
    transforms = {name: {"enabled": fused} for name in [*OPTIONAL, "simplify_layout"]}
    with with_nan_states(exporter.deploy(transforms=transforms)) as llm:
        assert_serves(llm, exporter.model)


@pytest.mark.parametrize("model_type", ["nemotron_h", "qwen3_5_text", "mamba2"])
def test_a_recurrent_layer_is_five_kernels(model_type):
    with exported_type(model_type).deploy() as llm:
        names = [op_name(node) for node in llm.graph.graph.nodes if not is_view(node)]
    names, layer = [name for name in names if name != "select_rows"], names.index("causal_conv")
    expected = ["linear", "causal_conv", "recurrence", "gated_rms_norm", "linear"]
    assert names[layer - 1 : layer + 4] == expected


@pytest.mark.parametrize("tokens", [1, 2, 3, 7, 8, 9])
def test_a_prompt_prefilled_a_few_tokens_at_a_time(tokens):
    exporter = exported_type("nemotron_h")
    with exporter.deploy(max_num_tokens=tokens) as llm:
        (result,) = llm.generate(prompts(19), greedy(3, logprobs=3, prompt_logprobs=3))
    assert_matches(exporter.model, result)


def test_padding_changes_no_result_and_no_other_slot():
    exporter = exported_type("qwen3_5_text")
    with with_nan_states(exporter.deploy()) as llm:
        runner = llm.engine.runner

        def run_padded(batch):
            prefills = any(work.end - work.start > 1 for work in batch)
            shape = StepShape(16, 4, 4, 4, padded=True) if prefills else StepShape(4, 4, 4, 0)
            return runner.run_eagerly(batch, shape)[: len(batch)]

        runner.run = run_padded
        for result in llm.generate(prompts(2, 3, 2), greedy(6, logprobs=3)):
            assert_matches(exporter.model, result)
        for state in runner.states:
            assert state[:3].isfinite().all() and state[3].isnan().all()


def test_warming_up_writes_only_the_spare_slot(monkeypatch):
    monkeypatch.setattr("torch.cuda.graph_pool_handle", lambda: None)
    with with_nan_states(exported_type("mamba2").deploy()) as llm:
        llm.engine.runner.warm_up()
        assert all(
            s[:-1].isnan().all() and s[-1].isfinite().all() for s in llm.engine.runner.states
        )


@pytest.mark.parametrize("overlaps", [False, True])
def test_preemption_and_repeated_prompts(overlaps):
    exporter = exported_type("nemotron_h")
    with exporter.deploy(kv_cache_config={"max_tokens": 40, "enable_block_reuse": True}) as llm:
        llm.engine.overlaps = overlaps
        for result in llm.generate(prompts(9, 13, 5) * 2, greedy(14, logprobs=3)):
            assert_matches(exporter.model, result)
        assert llm.stats.preemptions and not llm.stats.reused_tokens


@pytest.mark.parametrize(("model_type", "slots"), [("qwen3_5_text", 3), ("mamba2", 8)])
def test_states_that_do_not_all_fit_lower_the_batch_size(monkeypatch, model_type, slots):
    exporter = exported_type(model_type)
    settings = {"max_batch_size": 16, "kv_cache_config": {"free_gpu_memory_fraction": 1}}
    with exporter.deploy(**settings) as llm:
        plan = llm.memory
        assert sum(state.nbytes for state in llm.engine.runner.states) == 17 * plan.slot
    available = plan.weights + plan.working + 9 * plan.slot
    monkeypatch.setattr("autodeploy.deploy.available_memory", lambda device: available)
    with exporter.deploy(**settings) as llm:
        runner = llm.engine.runner
        assert llm.memory.slots == llm.config.max_batch_size == slots
        assert sum(tensor.nbytes for tensor in runner.caches + runner.states) <= 9 * plan.slot
        assert_serves(llm, exporter.model, lengths=range(1, 11))
    available = plan.weights + plan.working + plan.slot
    with pytest.raises(ConfigError, match=r"recurrent state.*no length would fit"):
        exporter.deploy(**settings)


@pytest.mark.slow
def test_an_installed_kernel_package_is_not_called(monkeypatch):
    model = build("qwen3_next")
    file = sys.modules[type(model).__module__]

    @functools.wraps(file.torch_chunk_gated_delta_rule)
    def needs_a_gpu(*args, **kwargs):
        raise RuntimeError("no GPU")

    monkeypatch.setattr(file, "torch_chunk_gated_delta_rule", needs_a_gpu)
    assert verify(model, device="cpu", tolerance=1e-4).passed
    assert file.torch_chunk_gated_delta_rule is needs_a_gpu


def test_an_unknown_argument_of_a_recurrent_layer_is_refused():
    model = build("mamba2", num_hidden_layers=1)
    model.backbone.layers[0].mixer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"seq_idx": torch.ones(1)}), with_kwargs=True
    )
    with pytest.raises(UnsupportedModelError, match=r"layers\.0\.mixer.*`seq_idx`"):
        Exporter(model)


@pytest.mark.parametrize("model_type", ["nemotron_h", "qwen3_5_text"])
def test_the_gpu_graph_runs_in_the_interpreter(interpreter, monkeypatch, model_type):
    monkeypatch.setattr(Support, "objection", lambda *arguments: None)  # so Triton comes first
    exporter = exported_type(model_type)
    with with_nan_states(exporter.deploy()) as llm:
        for result in llm.generate(prompts(19), greedy(2, logprobs=5)):
            assert_matches(exporter.model, result)
