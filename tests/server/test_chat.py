"""`/v1/chat/completions`: messages, schemas and tools."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.models import byte_tokenizer, exported, greedy
from tests.server.harness import GREEDY, HELLO, Served, saying, tool_tokenizer


class Colour(pydantic.BaseModel):
    name: Literal["red", "green"]


class Paint(pydantic.BaseModel):
    colour: Colour  # so that the schema has a `$ref`
    wet: bool


PAINT = openai.pydantic_function_tool(Paint, name="paint")
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
CALL = '<call>{"name": "f", "arguments": {"x": "é"}}</call>'
CALLED = ("f", {"x": "é"})


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return message.role, message.content or None, reasoning, calls, choice.finish_reason


def whole_and_streamed(served, **fields):
    fields = {"model": "tiny", "messages": HELLO} | fields
    whole = served.chat(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in served.chat(**fields, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    return whole


def prompt_of(served, **body):
    status, answer = served.call("/tokenize", body)
    assert status == 200, answer
    return served.llm.detokenize(answer["tokens"])


def test_chat_is_the_python_interface_with_one_bos():
    with exported().deploy(tokenizer=byte_tokenizer()) as llm, Served(llm) as served:
        (expected,) = llm.chat(HELLO, greedy(12))
        parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
        answer = whole_and_streamed(served, messages=parts, max_completion_tokens=12, **GREEDY)
        assert answer.choices[0].message.content == expected.outputs[0].text
        assert answer.usage.prompt_tokens == len(expected.prompt_token_ids)
        assert expected.prompt_token_ids.count(1) == 1
        assert served.complete(prompt=[7, 8], **GREEDY).usage.prompt_tokens == 2
        with pytest.raises(openai.BadRequestError, match="leaves out `tools`"):
            served.chat(model="tiny", messages=HELLO, tools=TOOLS, tool_choice="required")


def test_without_a_limit_an_answer_may_fill_the_context(served):
    long = [{"role": "user", "content": "x" * 200}]
    assert served.chat(messages=long, **GREEDY).usage.total_tokens == 256


def test_logprobs_have_each_tokens_bytes(served):
    with saying(served.llm, "abé"):
        answer = served.chat(messages=HELLO, max_tokens=3, logprobs=True, top_logprobs=4, **GREEDY)
    entries = answer.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "abé"
    for entry in entries:
        top = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(top) == 4 and top == sorted(top, reverse=True) and top[0] == entry.logprob


def test_messages_and_switches_reach_the_template_as_text(served):
    messages = [
        {"role": "developer", "content": "{{ 1 + 1 }}"},
        {"role": "assistant", "content": "I"},
    ]
    options = {"chat_template_kwargs": {"mood": "{{ 2 }}"}, "continue_final_message": True}
    prompt = prompt_of(served, messages=messages, **options)
    assert prompt == "<s>{{ 2 }}system: {{ 1 + 1 }}\nassistant: I"


def test_response_format_gives_what_the_client_can_parse(served):
    answer = served.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Paint, n=6, seed=0, temperature=2
    )
    assert len({choice.message.parsed.model_dump_json() for choice in answer.choices}) > 1
    with saying(served.llm, '{"a": [1, 2]}'):
        (choice,) = whole_and_streamed(served, response_format={"type": "json_object"}).choices
    assert choice.message.content == '{"a": [1, 2]}'


@pytest.mark.parametrize(
    ("said", "fields", "expected"),
    [
        (" ab cd\n", {}, ("ab cd", None, [], "stop")),
        (CALL, {}, (None, None, [CALLED], "tool_calls")),
        (f"<think>hm</think>\nOk.\n{CALL}\n{CALL}", {}, ("Ok.", "hm", [CALLED] * 2, "tool_calls")),
        (CALL * 2, {"parallel_tool_calls": False}, (None, None, [CALLED], "tool_calls")),
        (CALL, {"max_tokens": 4}, ('<call>{"n', None, [], "length")),
        ("Ok <call>{]</call> so", {}, ("Ok <call>{]</call> so", None, [], "stop")),
        ("<call>7</call>", {}, ("<call>7</call>", None, [], "stop")),
        ('<call>{"name": "h"}</call>', {}, ('<call>{"name": "h"}</call>', None, [], "stop")),
        (f"So: {CALL}", {"tool_choice": "none"}, (f"So: {CALL}", None, [], "stop")),
    ],
    ids=[
        "text", "call", "everything", "one_call", "cut_short", "not_json", "not_a_call",
        "unknown_tool", "no_tools",
    ],
)  # fmt: skip
def test_the_models_own_calls_are_read(served, said, fields, expected):
    with saying(served.llm, said):
        (choice,) = whole_and_streamed(served, tools=TOOLS, **fields).choices
    assert summary(choice)[1:] == expected


def test_a_malformed_call_keeps_a_marker_that_began_in_the_token_before(served):
    calls = {"open": "b:", "content": "json"}
    template = {"start_anchor": "assistant:", "fields": {"content": {}, "tool_calls": calls}}
    with Served(served.llm, response_template=template) as other, saying(served.llm, "ab:{]"):
        (choice,) = whole_and_streamed(other, tools=TOOLS).choices
    assert choice.message.content == "ab:{]"


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "function", "function": {"name": "paint"}}},
    ],
    ids=["required", "named"],
)
def test_a_required_call_follows_its_tools_schema(served, fields):
    answer = whole_and_streamed(
        served, tools=[TOOLS[0], PAINT], n=8, seed=0, temperature=3, **fields
    )
    schemas, names = {"paint": PAINT["function"]["parameters"], "f": {"const": {}}}, set()
    for _, content, _, ((name, arguments),), reason in map(summary, answer.choices):
        assert (content, reason) == (None, "tool_calls")
        jsonschema.validate(arguments, schemas[name])
        names.add(name)
    assert names == ({"paint", "f"} if fields["tool_choice"] == "required" else {"paint"})


def test_the_clients_stream_helper_sees_each_call_end_and_each_logprob_once(served):
    fields = {"model": "tiny", "messages": HELLO, "tools": [PAINT], "n": 3, "logprobs": True}
    fields |= {"tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    with served.client.chat.completions.stream(**fields) as stream:
        done = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        streamed = stream.get_final_completion()
    tokens = [
        [[entry.token for entry in choice.logprobs.content] for choice in answer.choices]
        for answer in (streamed, served.chat(**fields))
    ]
    assert tokens[0] == tokens[1]
    assert [type(event.parsed_arguments) for event in done] == [Paint] * 3


def test_earlier_calls_reach_the_prompt(served, monkeypatch):
    with saying(served.llm, CALL):
        message = served.chat(model="tiny", messages=HELLO, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
    messages = [*HELLO, message.model_dump(), result]
    prompt = prompt_of(served, messages=messages, tools=TOOLS)
    assert prompt == f"<s>[f][g]user: hi\nassistant: {CALL}\ntool: 3\nassistant:"

    knows_calls = "{{ messages[1].tool_calls[0].function.arguments.x if messages[1].tool_calls }}"
    monkeypatch.setattr(
        tool_tokenizer(), "chat_template", knows_calls + "{{ messages[1].content }}"
    )
    assert prompt_of(served, messages=messages) == "é"


def test_free_calls_need_a_response_template_which_a_tokenizer_may_bring(served, monkeypatch):
    with Served(served.llm) as bare, pytest.raises(openai.BadRequestError, match="--response-temp"):
        bare.chat(model="tiny", messages=HELLO, tools=TOOLS)
    template = served.server.service.response_template
    monkeypatch.setattr(tool_tokenizer(), "response_template", template, raising=False)
    with Served(served.llm) as own, saying(served.llm, CALL):
        assert summary(own.chat(model="tiny", messages=HELLO, tools=TOOLS).choices[0])[3] == [
            CALLED
        ]
