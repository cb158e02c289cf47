import math
from collections import Counter

import pytest
import torch

from autodeploy import RequestError, SamplingParams
from tests.models import Exporter, exported, greedy, random_prompts, reference_logprobs, tiny_model

(PROMPT,) = random_prompts(9)


@pytest.fixture(scope="module", params=[False, True], ids=["in_turn", "overlapped"])
def llm(request):
    with exported().deploy(max_batch_size=64, max_num_tokens=256) as llm:
        llm.engine.overlaps = request.param
        yield llm


def answer(llm, params):
    return llm.generate(PROMPT, params)[0].outputs[0]


def test_repetition_penalty_is_transformers(llm):
    ids = torch.tensor([PROMPT])
    expected = exported().model.generate(
        ids, max_new_tokens=40, repetition_penalty=1.4, eos_token_id=[]
    )
    found = answer(llm, greedy(40, repetition_penalty=1.4)).token_ids
    assert found == expected[0, 9:].tolist() != answer(llm, greedy(40)).token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(2.0, 0.0), (0.0, 0.7), (-1.0, 0.3)])
def test_presence_frequency_and_bias_count_only_the_output(llm, presence, frequency):
    bias = {PROMPT[0]: 3.0, 20: 3.5}
    params = greedy(25, presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias)
    found = answer(llm, params).token_ids
    rows = reference_logprobs(exported().model, PROMPT + found)[8:-1]
    for step, row in enumerate(rows):
        for token, amount in bias.items():
            row[token] += amount
        for token, count in Counter(found[:step]).items():
            row[token] -= presence + frequency * count
    assert rows.argmax(-1).tolist() == found
    assert found != answer(llm, greedy(25, logit_bias=bias)).token_ids


def test_eos_stop_ids_and_min_tokens(llm):
    def ending(**fields):
        output = answer(llm, SamplingParams(max_tokens=6, temperature=0, **fields))
        return len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending(logit_bias={2: 50}) == (1, "stop", 2)
    assert ending(logit_bias={2: 50}, min_tokens=3) == (4, "stop", 2)
    assert ending(logit_bias={2: 50}, ignore_eos=True) == (6, "length", None)
    assert ending(logit_bias={7: 50}, ignore_eos=True, stop_token_ids=[7]) == (1, "stop", 7)


def test_draws_follow_the_filtered_distribution(llm):
    params = SamplingParams(max_tokens=1, n=1000, temperature=0.5, top_k=4, seed=0)
    outputs = llm.generate(PROMPT, params)[0].outputs
    assert [output.index for output in outputs] == list(range(1000))
    counts = Counter(output.token_ids[0] for output in outputs)
    top = (reference_logprobs(exported().model, PROMPT)[-1] / 0.5).topk(4)
    assert set(counts) == set(top.indices.tolist())
    for token, share in zip(top.indices.tolist(), top.values.softmax(0), strict=True):
        assert abs(counts[token] / 1000 - share) < 0.05


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def sample(**fields):
        return answer(llm, SamplingParams(max_tokens=12, ignore_eos=True, **fields)).token_ids

    assert sample(seed=-1) == sample(seed=-1) != sample(seed=2)
    assert sample(temperature=1) != sample(temperature=1)
    assert sample(min_p=1.0) == sample(top_p=1e-9) == sample(top_k=1) == sample()
    assert sample(temperature=1e-30, top_p=0.5) == sample(top_k=10**30, temperature=0) == sample()


def test_logprobs_are_of_the_raw_distribution(llm):
    params = SamplingParams(max_tokens=1, logprobs=5, top_k=1, temperature=0.1, logit_bias={7: 50})
    (entries,) = answer(llm, params).logprobs
    expected = reference_logprobs(exported().model, PROMPT)[-1]
    assert list(entries) == [7, *expected.topk(5).indices.tolist()]
    for token, entry in entries.items():
        assert math.isclose(entry.logprob, expected[token], abs_tol=1e-4)
        assert entry.rank == (expected >= expected[token]).sum()


def test_each_prompt_may_have_its_own_params(llm):
    results = llm.generate([PROMPT] * 3, [greedy(1, logprobs=0), greedy(2), greedy(3, logprobs=4)])
    logprobs = [result.outputs[0].logprobs for result in results]
    assert [entries and list(map(len, entries)) for entries in logprobs] == [[1], None, [4, 4, 4]]
    with pytest.raises(RequestError, match="3 prompts came with 1"):
        llm.generate([PROMPT] * 3, [greedy()])


def test_unset_fields_come_from_the_generation_config(caplog):
    model = tiny_model()
    model.generation_config.update(do_sample=True, temperature=9.0, top_k=2, max_new_tokens=30)
    with caplog.at_level("INFO", "autodeploy"), Exporter(model).deploy() as llm:
        output = answer(llm, SamplingParams(logprobs=0, ignore_eos=True, seed=0))
        assert len(answer(llm, greedy(2)).token_ids) == 2
    ranks = [entry.rank for entries in output.logprobs for entry in entries.values()]
    assert (len(ranks), set(ranks)) == (30, {1, 2})
    assert sum("'top_k': 2" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 0},
        {"n": 10**9},
        {"stop": [""]},
        {"logprobs": 10**6},
        {"logit_bias": {3: math.inf}},
        {"min_tokens": 5, "max_tokens": 4},
        {"temprature": 1},
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        SamplingParams(**fields)
