"""The benchmark's shapes at full size, in bfloat16."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from autodeploy import SamplingParams, auto_deploy
from tests.models import greedy, random_prompts, sensitive
from tests.yardstick import MODEST, assert_within_yardstick, record_logits

pytestmark = pytest.mark.gpu

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
FEW_GRAPHS = {"cuda_graph_config": {"batch_sizes": [1, 8], "token_counts": [128]}, **MODEST}


@pytest.mark.parametrize("name", ["llama-1b", "qwen3-0.6b"])
def test_prefill_and_decode_meet_the_yardstick(name, backend):
    with torch.device("cuda"):
        config = AutoConfig.from_pretrained(MODELS / name)
        model = sensitive(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    assert model.dtype == torch.bfloat16
    longer = FEW_GRAPHS | {"max_seq_len": 4608}
    with auto_deploy(model, attn_backend=backend, max_num_tokens=4500, **longer) as llm:
        batches = [(120,), (4200,), (5, 33, 200, 700, 1100, 3000)]
        prompts = [random_prompts(*b, vocab=30000, seed=len(b) + b[0]) for b in batches]
        assert_within_yardstick(llm, model, prompts)


@pytest.mark.parametrize("name", ["llama-1b", "qwen3-0.6b"])
def test_dependent_launch_changes_no_bit_in_1000_steps(name):
    def logits(enabled):
        transforms = {"enable_dependent_launch": {"enabled": enabled}}
        settings = {"skip_loading_weights": True, "transforms": transforms, **FEW_GRAPHS}
        with auto_deploy(MODELS / name, **settings) as llm:
            assert (llm.report["enable_dependent_launch"].matches > 0) == enabled
            recorded = record_logits(llm)
            # So hot that every step gets a new token, whatever the random weights prefer.
            params = SamplingParams(max_tokens=1001, temperature=1e4, seed=1, ignore_eos=True)
            (result,) = llm.generate(random_prompts(27), params)
            assert len(set(result.outputs[0].token_ids)) > 900
            llm.generate(random_prompts(5, 30, 70, seed=1), params)
        return recorded

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs compute capability 9.0")
    on, off = logits(True), logits(False)
    assert on.keys() == off.keys()
    assert len(on) == 4 * 1001
    assert all(torch.equal(on[key], off[key]) and on[key].isfinite().all() for key in on)


def test_prompt_logprobs_for_8192_tokens_stay_within_the_memory_plan():
    settings = FEW_GRAPHS | {"max_seq_len": 9216, "kv_cache_config": {"max_tokens": 9216}}
    with auto_deploy(MODELS / "qwen3-0.6b", skip_loading_weights=True, **settings) as llm:
        assert llm.vocab_size > 150_000
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        (result,) = llm.generate(random_prompts(8192), greedy(1, prompt_logprobs=5))
        assert len(result.prompt_logprobs) == 8192
        whole = 8192 * llm.vocab_size * 2
        assert torch.cuda.max_memory_allocated() - before < min(llm.memory.working, whole / 4)
