"""`/v1/chat/completions`."""

from typing import Any

from autodeploy import CompletionOutput, RequestError
from autodeploy.server.answer import Answer, Choice
from autodeploy.server.conversation import render
from autodeploy.server.logprobs import Speller, chat_logprobs
from autodeploy.server.protocol import ChatBody, Function, Tool
from autodeploy.server.reader import Reader
from autodeploy.server.service import Service

# The response template of an answer that `_calls_schema` constrains.
ONLY_CALLS = {"start_anchor": "\0", "fields": {"tool_calls": {"content": "json"}}}
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class ChatChoice(Choice):
    def __init__(self, reader: Reader, speller: Speller, body: ChatBody) -> None:
        self._reader, self._speller, self._body = reader, speller, body
        self._logprobs: list[dict[str, Any]] = []
        self._finish_reason: str | None = None
        self._opened = False

    def add(self, piece: CompletionOutput) -> None:
        self._reader.feed(piece.text, last=piece.finish_reason is not None)
        called = piece.finish_reason == "stop" and self._reader.call_count
        self._finish_reason = "tool_calls" if called else piece.finish_reason
        if piece.logprobs is not None:
            self._logprobs += chat_logprobs(
                self._speller, piece.token_ids, piece.logprobs, self._body.top_logprobs
            )

    def take(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} | self._reader.take()
        message.setdefault("content", None if "tool_calls" in message else "")
        for call in message.get("tool_calls", ()):
            del call["index"]
        logprobs = self._take_logprobs()
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason}

    def take_chunks(self) -> list[dict[str, Any]]:
        """The role, and the end of an answer with calls, get chunks of their own.

        The `openai` client counts the logprobs of a choice's first chunk twice, and never reports
        a call in its last chunk as done.
        """
        chunks = [] if self._opened else [_chunk({"role": "assistant"})]
        chunks.append(_chunk(delta := self._reader.take(), self._take_logprobs()))
        if self._finish_reason and "tool_calls" in delta:
            chunks.append(_chunk({}))
        self._opened, chunks[-1]["finish_reason"] = True, self._finish_reason
        return chunks

    def _take_logprobs(self) -> dict[str, Any] | None:
        entries, self._logprobs = self._logprobs, []
        return {"content": entries} if self._body.logprobs else None


def _chunk(delta: dict[str, Any], logprobs: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": None}


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        llm = service.llm
        service.check_size(1, body.n)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs `logprobs: true`")
        tools = [] if body.tool_choice == "none" else body.tools
        prompt = render(service, body, tools)
        limits = body.max_completion_tokens, body.max_tokens, llm.max_seq_len
        params = body.sampling_params(
            max_tokens=next(limit for limit in limits if limit is not None),
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        template, prefix = None, prompt
        if body.tool_choice not in ("none", "auto"):
            params.json_schema, template, prefix = _calls_schema(body), ONLY_CALLS, ""
        elif params.json_schema is None:
            template = service.response_template
        if tools and template is not ONLY_CALLS:
            _check_free_choice(service, body)
        if template is not None:
            params.skip_special_tokens = False  # they mark the parts of an answer
        generation = llm.prepare([prompt], params, add_special_tokens=False)
        choices, names = [], {tool.function.name for tool in tools}
        for _ in range(body.n):
            parser = template and _parser(llm.tokenizer, template, prefix, tools)
            reader = Reader(parser, names, one_call=not body.parallel_tool_calls)
            choices.append(ChatChoice(reader, service.speller, body))
        super().__init__(service.settings.name, body, generation, choices)


def _parser(tokenizer: Any, template: dict[str, Any], prefix: str, tools: list[Tool]) -> Any:
    offered = [tool.model_dump() for tool in tools]
    try:
        return tokenizer.get_response_parser(template, prefix=prefix, tools=offered)
    except (ValueError, LookupError) as error:
        raise RequestError(f"the response template cannot read the prompt's end: {error}") from None


def _check_free_choice(service: Service, body: ChatBody) -> None:
    """When the model decides whether to call, it is unconstrained, and we must find its calls."""
    otherwise = "set tool_choice to `required` or to one tool"
    if body.response_format.type != "text":
        raise RequestError("response_format would rule out tool calls; set tool_choice to `none`")
    if any(tool.function.strict for tool in body.tools):
        raise RequestError(
            f"a `strict` tool cannot be enforced under tool_choice auto; {otherwise}"
        )
    if service.tool_call_form is None:
        raise RequestError(
            "this model has no response template with `tool_calls`, so its calls cannot be read; "
            f"start the server with --response-template, or {otherwise}"
        )


def _calls_schema(body: ChatBody) -> dict[str, Any]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not in `tools`")
    calls = [_call_schema(number, function) for number, function in enumerate(functions)]
    most = {} if choice == "required" and body.parallel_tool_calls else {"maxItems": 1}
    return {"type": "array", "minItems": 1, "items": {"anyOf": calls}} | most


def _call_schema(number: int, function: Function) -> dict[str, Any]:
    # With an `$id` of their own, the parameters stay the root that their `$ref`s start from.
    root = {"$id": f"urn:tool:{number}", "type": "object"}
    arguments = root | (function.parameters or NO_PARAMETERS)
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
