"""From OpenAI's messages to the model's prompt."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic_core import from_json

from autodeploy import RequestError
from autodeploy.server.protocol import Conversing, Message, Tool
from autodeploy.server.service import Service

# What transformers passes to a template, beside the arguments of `apply_chat_template`.
RESERVED = {"self", "messages", "conversations"}


def render(service: Service, body: Conversing, tools: list[Tool]) -> str:
    """Templates silently skip what they do not know, so check that tools and calls leave a mark."""
    options = _template_arguments(service.llm.tokenizer, body)
    with_options: Callable[..., str] = partial(service.llm.render_chat, **options)
    messages = [_message(message) for message in body.messages]
    offered = [tool.model_dump(exclude_none=True) for tool in tools] or None
    prompt = with_options(messages, tools=offered)
    if any("tool_calls" in message for message in messages):
        bare = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        if with_options(bare, tools=offered) == prompt:
            messages = [_with_calls_as_text(service, message) for message in messages]
            prompt = with_options(messages, tools=offered)
    if offered and with_options(messages) == prompt:
        raise RequestError("this model's chat template leaves out `tools`, so it cannot use them")
    return prompt


def _template_arguments(tokenizer: Any, body: Conversing) -> dict[str, Any]:
    """A request may set a template's own switches, and nothing that selects or feeds another."""
    for name, value in body.chat_template_kwargs.items():
        taken = tokenizer is not None and (
            name in inspect.signature(tokenizer.apply_chat_template).parameters
            or name in tokenizer.special_tokens_map
        )
        if taken or name in RESERVED or isinstance(value, list | dict):
            raise RequestError(
                f"chat_template_kwargs.{name:.80}: only a template's own variables can be set, "
                "and only to a boolean, a number or a string"
            )
    ending = body.model_dump(
        include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
    )
    return body.chat_template_kwargs | ending


def _message(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
    if message.role == "developer":
        fields["role"] = "system"
    content = message.content
    if content is None and message.role != "assistant":
        raise RequestError(f"a {message.role} message needs `content`")
    if isinstance(content, list):
        content = "\n".join(part.text for part in content)
    fields["content"] = content or ""
    for call in message.tool_calls or ():
        try:  # templates take the arguments as an object
            arguments = from_json(call.function.arguments or "{}")
        except ValueError as error:
            raise RequestError(f"a tool call's arguments are not valid JSON: {error}") from None
        function = {"name": call.function.name, "arguments": arguments}
        entry = call.model_dump(exclude_none=True) | {"function": function}
        fields.setdefault("tool_calls", []).append(entry)
    return fields


def _with_calls_as_text(service: Service, message: dict[str, Any]) -> dict[str, Any]:
    """For a chat template that drops earlier calls, write them as the model itself would."""
    if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
        return message
    form = service.tool_call_form or {}
    if form.get("content") != "json" or "open" not in form or "close_pattern" in form:
        raise RequestError(
            "this model's chat template leaves out the `tool_calls` of earlier messages, and no "
            "response template says how to write them as JSON"
        )
    markers = form["open"], form.get("close", "")
    opening, closing = (marker if isinstance(marker, str) else marker[0] for marker in markers)
    regions = calls if form.get("repeats") else [calls]
    text = "".join(opening + json.dumps(region, ensure_ascii=False) + closing for region in regions)
    return message | {"content": message["content"] + text}
