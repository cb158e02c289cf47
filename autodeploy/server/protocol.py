"""The bodies of requests. A field that is not listed here is refused, and null means unset."""

import codecs
import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from autodeploy import RequestError, SamplingParams

MAX_ALTERNATIVES = 20
MAX_FIELDS = 128
MAX_MESSAGES = 1 << 14
MAX_TOOLS = 1024
MAX_DETOKENIZED = 1 << 20

# Fields that cannot change an answer, and unsupported ones at the value that does nothing.
IGNORED = {"user", "metadata", "prompt_cache_key", "safety_identifier", "service_tier"}
NEUTRAL = {"best_of": 1, "suffix": "", "store": False, "modalities": ["text"]}

FORM = re.compile(r"\[|^(constrained-)?str$|^Tool$")  # how pydantic names a union's members

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or a million bad items make a million errors
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
# The engine's thread goes through these for each token, which every request would pay for.
Stop = Annotated[str, Field(max_length=1024)]
Stops = Annotated[Many[Stop], Field(max_length=64)]
StopIds = Annotated[Many[int], Field(max_length=1024)]
Biases = Annotated[dict[str, Any], Field(max_length=1024)]


class Part(BaseModel):
    # Frozen, or a part that is a default would be copied for each request.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, fields: object) -> object:
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:  # each would make an error
            raise ValueError(f"an object may have at most {MAX_FIELDS} fields")
        return fields


class Body(Part):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict) or len(fields) > MAX_FIELDS:
            raise RequestError(f"the body must be a JSON object of at most {MAX_FIELDS} fields")
        given = {
            name: value
            for name, value in fields.items()
            if value is not None and name not in IGNORED and value != NEUTRAL.get(name)
        }
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            raise RequestError(_describe(errors)) from None


def _describe(errors: ValidationError) -> str:
    """The first bad field. Of the forms that it may take, the one that came nearest to fitting."""
    found = errors.errors(include_input=False, include_url=False)
    error = max(
        (error for error in found if error["loc"][0] == found[0]["loc"][0]),
        key=lambda error: (len(error["loc"]), not error["type"].endswith("_type")),
    )
    path = ".".join(part for part in map(str, error["loc"]) if not FORM.search(part))
    problem = "not supported" if error["type"] == "extra_forbidden" else error["msg"]
    return f"{path:.200}: {problem}"


class StreamOptions(Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Schema(Part):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    body: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError("response_format: `json_schema` goes with the type json_schema")
        if self.json_schema is not None:
            return self.json_schema.body
        return {"type": "object"} if self.type == "json_object" else None


class Sampling(Part):
    """The fields that go to `SamplingParams` as they are. It checks their ranges."""

    n: int = 1
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Stop | Stops = []
    stop_token_ids: StopIds = []
    ignore_eos: bool = False
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Biases | None = None
    skip_special_tokens: bool = True


class GenerationBody(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")

    @property
    def is_plain(self) -> bool:
        """Whether it asks for one completion, and has no schema to compile."""
        return self.n == 1 and self.response_format.type == "text"

    def sampling_params(self, **others: Any) -> SamplingParams:
        fields = {name: getattr(self, name) for name in Sampling.model_fields}
        return SamplingParams(
            **fields | {"json_schema": self.response_format.constraint()} | others
        )


class CompletionBody(GenerationBody):
    prompt: str | list[Any]  # `LLM.prepare` checks the list
    max_tokens: int = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        if isinstance(given, list) and given and isinstance(given[0], str | list):
            return given
        return [given]

    @property
    def is_plain(self) -> bool:
        return super().is_plain and len(self.prompts) == 1


class TextPart(Part):
    type: Literal["text"]
    text: str


class Echoed(Part):
    """Clients send our messages back with fields of their own, such as `parsed` and `index`."""

    model_config = ConfigDict(extra="ignore")


class CalledFunction(Echoed):
    name: str
    arguments: str


class ToolCall(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None


class Function(Part):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class Conversing(Body):
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] = []
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, Any], Field(max_length=MAX_FIELDS)] = {}


class ChatBody(GenerationBody, Conversing):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self.tools


class TokenizeBody(Conversing):
    prompt: str | None = None
    add_special_tokens: bool = True  # to a prompt; a chat template writes its own


class DetokenizeBody(Body):
    tokens: Annotated[Many[int], Field(max_length=MAX_DETOKENIZED)]
