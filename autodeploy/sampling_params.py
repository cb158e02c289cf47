"""How a request wants its tokens chosen."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from autodeploy.errors import RequestError

DEFAULT_MAX_TOKENS = 256
MAX_LOGPROBS = 1024
MAX_COMPLETIONS = 1024


def _as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int) else value


TokenId = Annotated[int, Field(ge=0)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class SamplingParams(BaseModel):
    """A field left at None comes from the checkpoint's generation config, or is off."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None  # 0 is greedy
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 keep every token
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_COMPLETIONS)] = 1
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    stop_token_ids: Annotated[list[TokenId], BeforeValidator(_as_list)] = []
    ignore_eos: bool = False
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-1e30, le=1e30)]] | None = None
    logprobs: LogprobCount | None = None
    prompt_logprobs: LogprobCount | None = None
    skip_special_tokens: bool = True
    json_schema: dict[str, Any] | None = None

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as errors:
            error = errors.errors()[0]
            problem = "no such field" if error["type"] == "extra_forbidden" else error["msg"]
            given = f"{error['loc'][0]}={error['input']!r:.80}"
            raise RequestError(f"SamplingParams({given}): {problem}") from None
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens {self.min_tokens} exceeds max_tokens {self.max_tokens}")
        if self.json_schema is not None and (self.min_tokens or self.ignore_eos):
            raise RequestError("a JSON schema ends the answer: omit min_tokens and ignore_eos")
