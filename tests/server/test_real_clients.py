"""Real checkpoints behind real clients. lm-eval and guidellm run only where they are installed."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from autodeploy import CheckpointError, auto_deploy
from autodeploy.checkpoint.files import SMALL_FILES, locate
from tests.server.harness import Served

pytestmark = pytest.mark.hub

GRANITE_TEMPLATE = Path(__file__).parents[2] / "examples/granite_response_template.yaml"
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a large banana"], "label": 0},
    {"text": "Zürich 東京 🙂 One, two,", "choices": ["é", "three, four"], "label": 1},
    {"text": "One, two, three. " * 40 + "One,", "choices": ["two", "nine"], "label": 0},
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}


def folder_of(name):
    try:
        return str(locate(name, [*SMALL_FILES, "*.safetensors"]))
    except CheckpointError:
        pytest.skip(f"{name} cannot be downloaded")


def needs(command):
    return pytest.mark.skipif(not shutil.which(command), reason=f"{command} is not installed")


def run(folder, *arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run(arguments, cwd=folder, env=environment, check=True, timeout=600)


@pytest.fixture(scope="module")
def smollm():
    folder = folder_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    with auto_deploy(folder, device="cpu", max_seq_len=128) as llm, Served(llm, folder) as served:
        yield served, folder


@pytest.mark.clients
@needs("lm_eval")
def test_lm_eval_gets_the_log_likelihoods_of_its_hf_backend(smollm, tmp_path):
    served, model = smollm
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.json"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(yaml.safe_dump(task))

    def scores(backend, arguments):
        options = ["--tasks=local", "--include_path=.", "--batch_size=4", "--device=cpu"]
        run(tmp_path, "lm_eval", f"--model={backend}", f"--model_args={arguments}", *options,
            "--log_samples", f"--output_path={backend}")  # fmt: skip
        (samples,) = (tmp_path / backend).glob("*/samples_*.jsonl")
        rows = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        return [(float(score), is_greedy) for row in rows for score, is_greedy in row]

    # The last question is cut to fit. Only local-completions keeps a place for the new token.
    url = f"http://127.0.0.1:{served.port}/v1/completions"
    found = scores("local-completions", f"model={model},base_url={url},max_length=128")
    expected = scores("hf", f"pretrained={model},dtype=float32,max_length=126")
    assert len(found) == 6 and {is_greedy for _, is_greedy in found} == {"True", "False"}
    assert found == [(pytest.approx(score, abs=1e-3), greedy) for score, greedy in expected]


@pytest.mark.clients
@needs("guidellm")
def test_guidellm_completes_a_run(smollm, tmp_path):
    run(
        tmp_path, "guidellm", "run", "--disable-progress",
        f"--backend=kind=openai_http,target=http://127.0.0.1:{smollm[0].port}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=6",
        "--data=kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "--output=kind=json,path=report.json",
    )  # fmt: skip
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 6
    assert not requests["errored"]


def test_smollm2_follows_a_schema_and_refuses_tools(smollm):
    served, model = smollm
    body = {"messages": [{"role": "user", "content": "Give the capital of France as JSON."}]}
    schema = {"name": "city", "schema": CITY | {"additionalProperties": False}}
    answer = served.chat(
        model=model, response_format={"type": "json_schema", "json_schema": schema}, **body
    )
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}
    tools = [{"type": "function", "function": WEATHER}]
    status, refusal = served.call("/v1/chat/completions", body | {"tools": tools})
    assert status == 400 and "leaves out `tools`" in refusal["error"]["message"]


@pytest.mark.slow
def test_granite_calls_a_tool_and_uses_its_result():
    folder = folder_of("ibm-granite/granite-3.1-1b-a400m-instruct")
    template = yaml.safe_load(GRANITE_TEMPLATE.read_text())
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    tools = [{"type": "function", "function": WEATHER}]
    fields = {"model": "tiny", "tools": tools, "temperature": 0, "max_tokens": 40}
    with (
        auto_deploy(folder, device="cpu", max_seq_len=512) as llm,
        Served(llm, response_template=template) as served,
    ):
        for tool_choice in ("required", "auto"):
            (choice,) = served.chat(messages=messages, tool_choice=tool_choice, **fields).choices
            assert choice.finish_reason == "tool_calls", choice
            (call,) = choice.message.tool_calls
            assert call.function.name == "get_weather"
            assert json.loads(call.function.arguments) == {"city": "Paris"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        (choice,) = served.chat(messages=[*messages, choice.message, result], **fields).choices
        assert "17" in choice.message.content
