"""Bad input gets a 4xx that names the cause, and the server goes on."""

import logging

import openai
import pytest

from tests.server.harness import GREEDY, HELLO, Caller, Served, holding, read, wait_for

TOOL = {"type": "function", "function": {"name": "f"}}


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body}}}


def assert_refused(response, cause, status=400):
    assert response[0] == status and cause in response[1]["error"]["message"], response


def label(value):
    return ascii(value)[:30]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "x", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "x", "temperature": 1e999}', "temperature"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["x", ""]}, "prompt 1: the prompt is empty"),
        ({"prompt": [5, 10**30]}, "flat list"),
        ({"prompt": [5, "x"]}, "flat list"),
        ({"prompt": [5] * 10**6 + ["x" * 10**6]}, "flat list"),
        ({"prompt": 5}, "prompt: Input should be"),
        ({"prompt": [5, 272]}, "outside the vocabulary"),
        ({"prompt": [5] * 256}, "max_seq_len"),
        ({"prompt": ["x"] * 257}, "number of prompts is 257"),
        ({"prompt": ["x"] * 200, "n": 100}, "n times the number of prompts"),
        ({"prompt": [[5] * 200] * 8, "n": 99, "echo": True, "logprobs": 20}, "echo would return"),
        ({"n": 129}, "n is 129"),
        ({"n": 0}, "n=0"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "3"}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"stop": ["x"] * 65}, "stop: List should have at most 64"),
        ({"stop": ["x", 3]}, "stop.1: Input should be a valid string"),
        ({"stream_options": dict.fromkeys(range(200))}, "at most 128 fields"),
        ({"best_of": 2}, "best_of: not supported"),
        ({"suffix": "x"}, "suffix: not supported"),
        ({"use_beam_search": True}, "use_beam_search: not supported"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"$ref": "other.json"}), "schema cannot be used"),
        (schema({"description": "x" * 200_000}), "over 131072"),
        (schema({}) | {"ignore_eos": True}, "ignore_eos"),
    ],
    ids=label,
)
def test_a_bad_completion_request(served, body, cause):
    if isinstance(body, dict):
        body = {"prompt": "x", "stream": True} | body
    assert_refused(served.call("/v1/completions", body), cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "a conversation is"),
        ({"messages": [{"role": "user"}]}, "needs `content`"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content.0.type"),
        ({"top_logprobs": 2}, "needs `logprobs: true`"),
        ({"reasoning_effort": "low"}, "reasoning_effort: not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template: not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "kwargs.chat_template"),
        ({"chat_template_kwargs": {"tokenize": True}}, "kwargs.tokenize"),
        ({"chat_template_kwargs": {"self": 1}}, "kwargs.self"),
        ({"tool_choice": "required"}, "not in `tools`"),
        ({"tool_choice": "sometimes"}, "tool_choice: Input should be 'none'"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "not in `tools`"),
        ({"tools": [TOOL | {"function": {"name": "f", "strict": True}}]}, "strict"),
        ({"tools": [TOOL]} | schema({}), "rule out tool calls"),
    ],
    ids=label,
)
def test_a_bad_chat_request(served, body, cause):
    assert_refused(served.call("/v1/chat/completions", {"messages": HELLO} | body), cause)


def test_other_mistakes(served):
    assert_refused(served.call("/v1/completions", {"prompt": "x", "model": "big"}), "'tiny'", 404)
    assert_refused(served.call("/v1/embeddings", {}), "Not Found", 404)
    assert_refused(served.call("/v1/completions"), "Method Not Allowed", 405)
    assert_refused(served.call("/tokenize", {}), "either")
    assert_refused(served.call("/detokenize", {"tokens": [-1]}), "outside the vocabulary")


def test_a_large_body_is_refused_before_it_has_all_been_sent(served):
    with Served(served.llm, max_body_bytes=100) as small:
        announced = small.call("/v1/completions", b"", **{"Content-Length": "101"})
        assert_refused(announced, "larger than 100 bytes", 413)
        unending = small.send("/tokenize", b"", **{"Transfer-Encoding": "chunked"})
        unending.send(b"65\r\n" + b" " * 101 + b"\r\n")
        assert_refused(read(unending), "larger than 100 bytes", 413)


def test_a_full_queue_is_a_429_until_it_has_room(served):
    body = {"prompt": "x", "max_tokens": 2}
    with Served(served.llm, max_queue=3) as small, holding(served.llm, 1) as gate:
        first = small.send("/v1/completions", body | {"n": 2})
        gate.reached.wait(60)
        assert_refused(small.call("/v1/completions", body | {"n": 2}), "queue of 3", 429)
        second = small.send("/v1/completions", body)
        wait_for(lambda: small.server.service.open_completions == 3)
        assert_refused(small.call("/v1/completions", body), "queue of 3", 429)
        gate.opened.set()
        assert read(first)[0] == read(second)[0] == small.call("/v1/completions", body)[0] == 200


def test_a_key_guards_everything_but_health(served):
    with Served(served.llm, api_key="sesame") as locked:
        for path in ("/v1/models", "/v1/models/tiny", "/metrics", "/tokenizer_info"):
            assert_refused(locked.call(path), "API key", 401)
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
            assert_refused(locked.call(path, {}, Authorization="Bearer sésame"), "API key", 401)
        with pytest.raises(openai.AuthenticationError):
            locked.complete(prompt="x", **GREEDY)
        assert Caller(locked.port, "sesame").complete(prompt="x", **GREEDY).choices
        assert locked.call("/health")[0] == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Host": "page.example:8000"},
        {"Host": "localhost.page.example"},
        {"Host": "127.0.0.1.page.example"},
        {"Host": "[odd"},
    ],
    ids=label,
)
def test_a_web_page_cannot_use_a_server_without_a_key(served, headers):
    assert_refused(served.call("/v1/completions", {"prompt": "x"}, **headers), "--api-key", 403)
    assert_refused(served.call("/v1/models", **headers), "--api-key", 403)
    assert served.call("/health", **headers)[0] == 200


def test_programs_and_proxies_are_not_taken_for_web_pages(served):
    for host in ("localhost", "LocalHost:8000", "llm.localhost", "[::1]:8000", "0.0.0.0:8000"):
        assert served.call("/v1/models", Host=host)[0] == 200
    named, page = {"Host": "llm.example"}, {"Origin": "https://page.example"}
    with Served(served.llm, api_key="sesame") as locked:
        assert locked.call("/v1/models", Authorization="Bearer sesame", **named, **page)[0] == 200
    with Served(served.llm, host="llm.example") as public:
        assert public.call("/v1/models", **named)[0] == 200
        assert public.call("/v1/completions", {"prompt": "x"}, **named, **page)[0] == 403


def test_prompts_stay_out_of_the_log(served, caplog):
    with caplog.at_level(logging.DEBUG, "autodeploy"):
        served.call("/v1/completions?prompt=secret", {"prompt": "secret"})
        served.call("/v1/completions", {"prompt": {"secret": 1}})
        wait_for(lambda: "status 400" in caplog.text)
    assert "status 200" in caplog.text and "secret" not in caplog.text
