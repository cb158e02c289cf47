"""`/v1/completions` and the small endpoints, through the `openai` client."""

import math
from unittest.mock import Mock

import pytest

from autodeploy import RequestError, SamplingParams
from tests.models import exported, greedy, random_prompts, reference_logprobs
from tests.server.harness import GREEDY, Served, around_steps, events, saying

EMOJI = "\N{GRINNING FACE}"


def whole_and_streamed(served, **fields):
    """The whole answer, once the stream's chunks have been seen to add up to it."""
    whole = served.complete(**fields)
    *chunks, last = served.complete(**fields, stream=True, stream_options={"include_usage": True})
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [p.finish_reason for p in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        for column in ("tokens", "text_offset") if choice.logprobs else ():
            streamed = [entry for part in parts for entry in getattr(part.logprobs, column)]
            assert streamed == getattr(choice.logprobs, column)
    return whole


@pytest.mark.parametrize("prompt", ["hello", ["hello", "x"], [5, 6, 7], [[5, 6, 7], [8]]], ids=str)
def test_answers_are_those_of_the_python_interface(served, prompt):
    fields = {"max_tokens": 9, "n": 3, "seed": 7, "temperature": 0.9, "presence_penalty": 0.5}
    results = served.llm.generate(prompt, SamplingParams(**fields, logit_bias={9: 2}))
    outputs = [output for result in results for output in result.outputs]
    answer = whole_and_streamed(served, model="tiny", prompt=prompt, logit_bias={"9": 2}, **fields)
    assert [(c.index, c.text, c.finish_reason) for c in answer.choices] == [
        (index, output.text, output.finish_reason) for index, output in enumerate(outputs)
    ]
    assert answer.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert answer.usage.completion_tokens == sum(len(output.token_ids) for output in outputs)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("bcde", "a", "stop"), ("efX", "abcdef", "length"), ([*"12345", "d"], "abc", "stop")],
)
def test_stop_strings_across_tokens(served, stop, text, reason):
    with saying(served.llm, "abcdef"):
        (choice,) = whole_and_streamed(
            served, prompt="x", max_tokens=3, stop=stop, **GREEDY
        ).choices
    assert (choice.text, choice.finish_reason) == (text, reason)


@pytest.mark.parametrize(("tokens", "text"), [(4, EMOJI), (2, "\N{REPLACEMENT CHARACTER}")])
def test_an_emoji_split_over_four_tokens(served, tokens, text):
    with saying(served.llm, EMOJI):
        answer = whole_and_streamed(served, prompt="x", max_tokens=tokens, logprobs=0, **GREEDY)
    assert answer.choices[0].text == text
    assert answer.choices[0].logprobs.tokens[:2] == ["bytes:\\xf0", "bytes:\\x9f"]


@pytest.mark.parametrize("bias", [{}, {"2": 100}], ids=["any_token", "eos"])
def test_echoed_logprobs_twice_with_prefix_reuse(served, bias):
    (ids,) = random_prompts(33)
    served.complete(prompt=ids, max_tokens=1, **GREEDY)
    assert served.complete(prompt=ids, **GREEDY).usage.prompt_tokens_details.cached_tokens == 32
    expected = reference_logprobs(exported().model, ids)
    tokens = [*ids[1:], 2 if bias else expected[-1].argmax()]
    fields = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "logit_bias": bias}
    for _ in range(2):
        found = served.complete(model="tiny", prompt=[ids], seed=1234, **fields).choices[0].logprobs
        assert len(found.tokens) == len(found.token_logprobs) == len(found.top_logprobs) == 34
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        rows = zip(expected, tokens, found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
        for row, token, logprob, top in rows:
            assert logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert max(top.values()) == pytest.approx(row.max().item(), abs=1e-4)
            assert (logprob == max(top.values())) == (token == row.argmax())


def test_echo_in_a_stream_of_several_choices(served):
    prompts = ["abé" * 12, "cd"]  # the short one is answered first
    with saying(served.llm, "efg"):
        answer = whole_and_streamed(
            served, prompt=prompts, echo=True, logprobs=2, n=2, max_tokens=2, **GREEDY
        )
    assert [choice.text for choice in answer.choices] == [p + "efg" for p in prompts for _ in "12"]
    assert answer.choices[3].logprobs.tokens == ["<s>", "cd", "ef", "g"]
    assert answer.choices[3].logprobs.text_offset == [0, 0, 2, 4]
    assert answer.choices[1].logprobs.text_offset[-3:] == [35, 36, 38]


def test_offsets_count_the_special_tokens_that_are_in_the_text(served):
    fields = {"prompt": "ab</s>cd", "echo": True, "logprobs": 0, "max_tokens": 3, "model": "tiny"}
    for skip, offsets in ((True, [0, 0, 2, 6, 8, 10, 10]), (False, [0, 0, 2, 6, 8, 10, 13])):
        with saying(served.llm, "ef<s>g"):
            answer = whole_and_streamed(served, extra_body={"skip_special_tokens": skip}, **fields)
        assert answer.choices[0].logprobs.text_offset == offsets


def test_a_prompt_that_fails_half_scored_gives_its_error(served):
    def failing_long_prompts(run, batch):
        return run(batch) * (math.nan if batch[-1].start else 1)

    body = {"prompt": [[5], [6] * 250], "echo": True, "logprobs": 0, "max_tokens": 1}
    with around_steps(served.llm, failing_long_prompts):
        status, answer = served.call("/v1/completions", body)
    assert status == 400 and "not finite" in answer["error"]["message"]


def test_a_vocabulary_that_llguidance_cannot_read_is_tried_once(served, monkeypatch):
    unreadable = Mock(side_effect=RequestError("llguidance cannot read this model's tokenizer"))
    monkeypatch.setattr(served.llm, "token_bytes", unreadable)
    with Served(served.llm) as other:
        answer = other.complete(prompt="abcd", echo=True, logprobs=0, max_tokens=0, **GREEDY)
    assert (answer.choices[0].logprobs.tokens, unreadable.call_count) == (["<s>", "ab", "cd"], 1)


def test_a_body_may_start_with_a_byte_order_mark(served):
    assert served.call("/tokenize", '{"prompt": "ab"}'.encode("utf-8-sig"))[1]["count"] == 2


def test_echo_alone_scores_a_prompt(served):
    ids = served.llm.tokenize("abcd")
    answer = whole_and_streamed(served, prompt=ids, echo=True, logprobs=0, max_tokens=0, **GREEDY)
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("abcd", 0)
    assert len(answer.choices[0].logprobs.token_logprobs) == 3


def test_logprobs_are_finite_whatever_is_filtered_or_impossible(served):
    def with_impossible_tokens(run, batch):
        logits = run(batch)
        logits[:, 6:] = -math.inf
        return logits

    body = {"prompt": [7, 8], "logprobs": 5, "top_k": 1, "max_tokens": 2, "echo": True}
    with around_steps(served.llm, with_impossible_tokens):
        found = served.call("/v1/completions", body)[1]["choices"][0]["logprobs"]
    assert [len(top) for top in found["top_logprobs"][1:]] == [6, 5, 5]
    assert all(math.isfinite(value) for top in found["top_logprobs"][1:] for value in top.values())


def test_a_request_may_fill_the_context_exactly(served):
    answer = served.complete(prompt=random_prompts(255), max_tokens=1, **GREEDY)
    assert answer.usage.total_tokens == served.client.models.retrieve("tiny").max_model_len == 256


def test_every_chunk_with_a_choice_has_a_token_and_is_ascii(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "x", "stream": True, "stream_options": options, "stop": None, "best_of": 1}
    with saying(served.llm, "a\u2028b"):
        status, stream = served.call("/v1/completions", body)
    *chunks, last = events(stream)
    counts = [0] + [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert status == 200 and stream.isascii() and counts == sorted(set(counts))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)


def test_tokenize_and_detokenize(served):
    def tokens(**body):
        return served.call("/tokenize", body)[1]["tokens"]

    ids = tokens(prompt="abé", add_special_tokens=False)
    assert tokens(prompt="abé") == [1, *ids] == served.llm.tokenizer.encode("abé")
    assert served.call("/detokenize", {"tokens": [1, *ids]}) == (200, {"prompt": "<s>abé"})
    messages = [{"role": "user", "content": "hi"}]
    assert tokens(messages=messages) == served.llm.chat_prompt(messages)
    assert served.call("/tokenizer_info")[1]["eos_token"] == "</s>"
    assert [model.id for model in served.client.models.list()] == ["tiny"]


def test_a_model_without_a_tokenizer_serves_ids():
    with exported().deploy() as llm, Served(llm) as served:
        answer = served.complete(prompt=[5, 6], max_tokens=3, logprobs=0, echo=True, **GREEDY)
        ids = [5, 6, *llm.generate([5, 6], greedy(3))[0].outputs[0].token_ids]
        assert answer.choices[0].logprobs.tokens == [f"token_id:{token}" for token in ids]
        assert served.call("/v1/completions", {"prompt": "text"})[0] == 400


def test_metrics_count_what_happened(served):
    served.wait_until_idle()
    before = served.metrics()
    for _ in range(2):
        served.complete(prompt=random_prompts(9, seed=5), max_tokens=4, **GREEDY)
    served.call("/v1/completions", {"prompt": ""})
    after = served.metrics()
    expected = {
        "requests_total:200": 2,
        "requests_total:400": 1,
        "prompt_tokens_total": 18,
        "completion_tokens_total": 8,
        "prefix_hit_tokens_total": 8,
        "preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 2,
        "request_duration_seconds_count": 2,
    }
    names = {name: f"autodeploy_{name}" for name in expected}
    assert {name: after[key] - before.get(key, 0) for name, key in names.items()} == expected
    assert after["autodeploy_pages_free"] == after["autodeploy_pages"] > 0
