"""Splitting a model's text into content, reasoning and tool calls, with transformers' parser."""

import uuid
from collections.abc import Collection
from typing import Any

from pydantic_core import to_json

# Our name for each field of a response template that is text.
TEXT_FIELDS = {
    "content": "content",
    "thinking": "reasoning_content",
    "reasoning": "reasoning_content",
    "reasoning_content": "reasoning_content",
}


class Reader:
    """Fed the same tokens, it reads the same, whether it is emptied after each or at the end."""

    def __init__(self, parser: Any, tools: Collection[str], one_call: bool) -> None:
        """With no `parser`, everything is content. Only `tools` can be called."""
        self._parser, self._tools, self._one_call = parser, tools, one_call
        self._texts: dict[str, list[str]] = {}
        self._calls: list[dict[str, Any]] = []
        self._unread = ""  # what follows the last thing that the parser gave to show
        # The whitespace that ends each text so far. It is shown only if more follows.
        self._spaces = {
            TEXT_FIELDS[event["field"]]: ""
            for event in (parser.initial_events if parser else ())
            if event["field"] in TEXT_FIELDS and event.get("text", "").strip()
        }
        self.call_count = 0

    def feed(self, text: str, last: bool) -> None:
        if self._parser is not None:
            self._unread += text
            try:
                events = self._parser.feed(text)
                for event in events + self._parser.finalize()[1] if last else events:
                    self._read(event)
                return
            except (ValueError, LookupError, TypeError, RuntimeError):
                self._parser = None  # a call is malformed or cut short, so show it as it is
                text = self._spaces.get("content", "") + self._unread
        self._texts.setdefault("content", []).append(text)

    def take(self) -> dict[str, Any]:
        """The fields of a message that have grown since the last time."""
        fields: dict[str, Any] = {name: "".join(parts) for name, parts in self._texts.items()}
        if self._calls:
            fields["tool_calls"] = self._calls
        self._texts, self._calls = {}, []
        return fields

    def _read(self, event: dict[str, Any]) -> None:
        if event["type"] == "region_chunk" and event["field"] in TEXT_FIELDS:
            self._add_text(TEXT_FIELDS[event["field"]], event["text"])
            self._unread = self._unread.partition(event["text"])[2]  # a marker may have begun
        elif event["field"] == "tool_calls" and not self._tools:
            raise ValueError("no tool was offered")
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for function in [_function(call, self._tools) for call in calls]:
                self._add_call(function)
            self._unread = ""

    def _add_text(self, name: str, text: str) -> None:
        text = self._spaces[name] + text if name in self._spaces else text.lstrip()
        if shown := text.rstrip():
            self._texts.setdefault(name, []).append(shown)
        if text:
            self._spaces[name] = text[len(shown) :]

    def _add_call(self, function: dict[str, str]) -> None:
        if not (self._one_call and self.call_count):
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            self._calls.append({"index": self.call_count} | call)
            self.call_count += 1


def _function(call: Any, tools: Collection[str]) -> dict[str, str]:
    function = dict(dict(call).get("function", call))
    name, arguments = function.pop("name"), function.pop("arguments", None)
    if arguments is None and not function:
        arguments = {}
    if not (name in tools and isinstance(arguments, dict)):
        raise ValueError("a call is a tool's name and an object of arguments")
    return {"name": name, "arguments": to_json(arguments).decode()}
