"""Recurrent layers in CUDA graphs, with dependent launch and overlapped steps."""

import pytest
import torch

from autodeploy import auto_deploy
from tests.models import SMALL, assert_matches, assert_serves, greedy, random_prompts
from tests.tiny import build, exported_type
from tests.yardstick import assert_within_yardstick

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("model_type", ["nemotron_h", "qwen3_5_text", "mamba"])
def test_float32_matches_transformers(model_type):
    exporter = exported_type(model_type)
    with exporter.deploy("cuda", kv_cache_config={"max_tokens": 56}) as llm:
        notes = llm.report["select_kernels"].notes
        assert llm.engine.runner.graphs and any("recurrence: triton" in note for note in notes)
        for state in llm.engine.runner.states:
            state.fill_(torch.nan)
        assert_serves(llm, exporter.model)
        for result in llm.generate(random_prompts(9, 13, 5, vocab=256) * 2, greedy(14, logprobs=3)):
            assert_matches(exporter.model, result)  # in graphs, which prompt logprobs prevent
        assert llm.stats.preemptions


@pytest.mark.parametrize("model_type", ["bamba", "qwen3_5_text"])
def test_bfloat16_meets_the_yardstick(model_type):
    model = build(model_type).to("cuda", torch.bfloat16)
    with auto_deploy(model, **SMALL | {"max_num_tokens": 64}) as llm:
        batches = [random_prompts(*lengths, vocab=256) for lengths in ([90, 70, 33], [1, 7, 9])]
        assert_within_yardstick(llm, model, batches)
