"""JSON-schema output."""

from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from autodeploy import RequestError, SamplingParams
from tests.models import byte_tokenizer, exported, greedy, random_prompts, reference_logprobs


class Thing(BaseModel, extra="forbid"):
    kind: Literal["abcd", "é", "ef"]
    word: str = Field(max_length=4)
    sizes: list[Annotated[int, Field(ge=0, le=99)]] = Field(max_length=3)


SCHEMA = Thing.model_json_schema()


@pytest.fixture(scope="module")
def roomy():
    with exported().deploy(tokenizer=byte_tokenizer(), max_batch_size=16) as llm:
        yield llm


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_answers_are_valid_and_the_same_when_overlapped_and_preempted(device):
    prompts = random_prompts(5, 9, 30, 3)
    params = [
        SamplingParams(json_schema=SCHEMA, n=3, seed=1, top_k=20, repetition_penalty=1.2),
        greedy(40),
        SamplingParams(json_schema=SCHEMA, temperature=0),
        SamplingParams(json_schema={"enum": [1, 12]}, n=2, seed=0),
    ]
    cache = {"max_tokens": 120}
    with exported().deploy(device, byte_tokenizer(), kv_cache_config=cache) as llm:
        llm.engine.overlaps = False
        alone = [llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)]
        llm.engine.overlaps, before = True, llm.stats.preemptions
        together = llm.generate(prompts, params)
        assert llm.stats.preemptions > before
    assert [result.outputs for result in together] == [result.outputs for result in alone]
    assert len({output.text for output in together[0].outputs}) == 3
    things, numbers = together[0].outputs + together[2].outputs, together[3].outputs
    assert {output.finish_reason for output in things + numbers} == {"stop"}
    assert {output.text for output in numbers} <= {"1", "12"}
    for output in things:
        Thing.model_validate_json(output.text, strict=True)


def test_greedy_takes_the_likeliest_allowed_token_and_reports_its_raw_logprob(roomy):
    digits = byte_tokenizer().convert_tokens_to_ids(list("123456789"))  # 0 may be written as -0
    params = SamplingParams(json_schema={"enum": list(range(1, 10))}, temperature=0, logprobs=0)
    for result in roomy.generate(random_prompts(4, 5, 6), params):
        row = reference_logprobs(exported().model, result.prompt_token_ids)[-1, digits]
        (output,) = result.outputs
        assert (output.text, output.token_ids[1:]) == (str(1 + row.argmax().item()), [2])
        assert output.logprobs[0][output.token_ids[0]].logprob == pytest.approx(
            max(row.tolist()), abs=1e-4
        )


def test_a_schema_that_fails_midway_fails_only_its_request(roomy):
    endless = {"type": "array", "prefixItems": [{"$ref": "#/$defs/a"}], "minItems": 1}
    params = SamplingParams(json_schema=endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}})
    with pytest.raises(RequestError, match="schema cannot be used") as caught:
        roomy.generate([[5], [6]], [params, greedy()])
    assert caught.value.results[1].outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "colour"}, "colour"), ({"not": {}}, "not"), ({"const": {1}}, "serializable")],
)
def test_a_bad_schema_is_refused(roomy, schema, cause):
    with pytest.raises(RequestError, match=cause):
        roomy.stream([5], SamplingParams(json_schema=schema))
