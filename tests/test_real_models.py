"""Real checkpoints against transformers. They are downloaded, hence the `hub` marker."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from autodeploy import CheckpointError, SamplingParams, auto_deploy
from autodeploy.checkpoint.files import locate
from tests.models import assert_matches
from tests.yardstick import MODEST, assert_within_yardstick

pytestmark = pytest.mark.hub

SMOLLM = os.environ.get("SMOLLM2_FOLDER", "HuggingFaceTB/SmolLM2-135M-Instruct")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = ["Once upon a time", "def fibonacci(n):\n", "Zürich 東京 🙂", "One, two, three. " * 12]


def load(name, dtype):
    try:
        locate(name)
    except CheckpointError:
        pytest.skip(f"{name} cannot be downloaded")
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")


@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2", GRANITE])
@pytest.mark.slow
def test_greedy_text_and_logprobs_alone_and_in_a_mixed_batch(name):
    model = load(name, torch.float32)
    params = SamplingParams(max_tokens=16, temperature=0, logprobs=5, prompt_logprobs=1)
    with auto_deploy(name, device="cpu", max_num_tokens=32) as llm:
        together = llm.generate(PROMPTS, params)
        for prompt, batched in zip(PROMPTS, together, strict=True):
            ids = llm.tokenizer(prompt, return_tensors="pt")
            new = model.generate(**ids, max_new_tokens=16, do_sample=False)[
                0, ids.input_ids.shape[1] :
            ]
            for result in (batched, llm.generate(prompt, params)[0]):
                assert result.outputs[0].text == llm.tokenizer.decode(new, skip_special_tokens=True)
                assert_matches(model, result, tolerance=1e-3)


@pytest.mark.gpu
def test_smollm2_answers_on_the_fused_triton_path():
    model = load(SMOLLM, torch.bfloat16).cuda()
    with auto_deploy(SMOLLM, **MODEST) as llm:
        notes = llm.report["select_kernels"].notes
        assert {"linear: triton x121", "paged_attention: triton x30"} <= set(notes)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = llm.chat(question, SamplingParams(temperature=0))[0].outputs[0]
        print(answer.text)
        assert "Paris" in answer.text and answer.finish_reason == "stop"
        assert_within_yardstick(llm, model, [PROMPTS[:1], PROMPTS[1:]], new_tokens=32)
