"""RoPE whose frequencies depend on the length of the request."""

import copy
import functools

import pytest
import torch

from tests.models import (
    Exporter,
    assert_matches,
    assert_serves,
    greedy,
    random_prompts,
    reference_logprobs,
    tiny_model,
)

LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 32,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}


@functools.cache
def longrope():
    return Exporter(
        tiny_model("phi3", rope_parameters=LONGROPE, original_max_position_embeddings=32)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_short_and_a_long_request_are_each_as_if_alone(device):
    with longrope().deploy(device) as llm:
        assert_serves(llm, longrope().model, lengths=(20, 40))


def test_a_long_request_does_not_reuse_the_pages_of_a_short_one():
    (prompt,) = random_prompts(40)
    with longrope().deploy() as llm:
        for length, cached in ((20, 0), (40, 0), (21, 20), (39, 36)):
            (result,) = llm.generate(prompt[:length], greedy(3, logprobs=3))
            assert result.num_cached_tokens == cached
            assert_matches(longrope().model, result)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_that_grows_long_is_computed_again(overlaps):
    with longrope().deploy() as llm:
        llm.engine.overlaps = overlaps
        results = llm.generate(random_prompts(29, 32, 33), greedy(7, logprobs=0))
        assert llm.stats.free_pages == llm.stats.total_pages
    for result in results:
        ids, output = list(result.prompt_token_ids), result.outputs[0]
        for token, entry in zip(output.token_ids, output.logprobs, strict=True):
            expected = reference_logprobs(longrope().model, ids)[-1]
            assert entry[token].logprob == pytest.approx(expected.max().item(), abs=1e-4)
            ids.append(token)


def test_dynamic_rope_even_if_the_model_object_has_seen_a_longer_sequence():
    model = tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    model(torch.zeros(1, 600, dtype=torch.long))
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)


@functools.cache
def dynamic(model_type="llama"):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = tiny_model(model_type, rope_parameters=rope, max_position_embeddings=16)
    return Exporter(model, max_seq_len=64)


def assert_as_generate(model, result):
    ids, output = torch.tensor([result.prompt_token_ids]), result.outputs[0]
    expected = copy.deepcopy(model).generate(  # it remembers the longest sequence that it has seen
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=len(output.token_ids),
        eos_token_id=None, do_sample=False, output_logits=True, return_dict_in_generate=True,
    ).logits  # fmt: skip
    for token, entry, logits in zip(output.token_ids, output.logprobs, expected, strict=True):
        best = logits.log_softmax(-1).max().item()
        assert entry[token].logprob == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["llama", "cohere"])  # cohere interleaves its frequencies
def test_dynamic_rope_beyond_the_trained_length_is_as_generate(model_type, device):
    exporter, (prompt,) = dynamic(model_type), random_prompts(40)
    with exporter.deploy(device, kv_cache_config={"max_tokens": 72}) as llm:
        llm.engine.overlaps = True
        results = llm.generate([prompt[:n] for n in (5, 12, 16, 17, 40)], greedy(20, logprobs=0))
        results += [llm.generate(prompt[:n], greedy(2, logprobs=0))[0] for n in (40, 39)]
        assert llm.stats.preemptions
    assert [result.num_cached_tokens for result in results[-2:]] == [36, 0]
    for result in results:
        assert_as_generate(exporter.model, result)
