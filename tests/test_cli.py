import io
import json
import subprocess
import sys

import pytest

from autodeploy import SamplingParams, auto_deploy, cli
from tests.models import byte_tokenizer, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(max_position_embeddings=512).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        cli.app([*arguments, "--set", "device=cpu"], standalone_mode=False)
        return capsys.readouterr()

    return run


def test_generate_prints_the_answer_and_only_that(run, folder):
    with auto_deploy(folder, device="cpu") as llm:
        (expected,) = llm.generate("[bold]héllo", SamplingParams(max_tokens=9, seed=4))
    options = "--max-tokens", "9", "--seed", "4"
    assert run("generate", folder, "[bold]héllo", *options).out == expected.outputs[0].text + "\n"
    printed = run("generate", folder, "-", "--report", *options, stdin="[bold]héllo")
    assert printed.out == expected.outputs[0].text + "\n"
    assert "fuse_add_rms_norm" in printed.err


def test_chat_keeps_the_history(run, folder):
    messages, answers = [{"role": "system", "content": "be brief"}], []
    with auto_deploy(folder, device="cpu") as llm:
        for line in ("one", "two"):
            messages.append({"role": "user", "content": line})
            answers.append(llm.chat(messages, SamplingParams(max_tokens=5))[0].outputs[0].text)
            messages.append({"role": "assistant", "content": answers[-1]})
    printed = run("chat", folder, "--max-tokens", "5", "--system", "be brief", stdin="one\n\ntwo\n")
    assert printed.out == "\n".join(answers) + "\n"


def test_bench_runs_on_a_bare_config_and_skips_what_does_not_fit(run, tmp_path, monkeypatch):
    monkeypatch.setattr("autodeploy.bench.run.read_bandwidth", lambda device: 1e9)
    model = tiny_model(tie_word_embeddings=False)
    model.config.save_pretrained(tmp_path)
    arguments = "bench", str(tmp_path), "--only", "ttft_128_ms", "--only", "ttft_8k_ms"
    results = json.loads(run(*arguments, "--json").out)
    read = sum(w.nbytes for name, w in model.named_parameters() if "embed_tokens" not in name)
    assert results["floor_ms"] == pytest.approx(read / 1e6)
    share = results["floor_ms"] / results["figures"]["ttft_128_ms"]
    assert results["share_of_floor"] == {"ttft_128_ms": share}
    table = run(*arguments).out
    assert "% of the floor" in table and "needs a context of 8193" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/model", "hi"], "CheckpointError: './no/such/model' is not a folder"),
        (["model", "hi", "--set", "dtype"], "ConfigError: --set takes KEY=VALUE"),
        (["model", "hi", "--top-p", "2"], "RequestError: SamplingParams(top_p=2.0)"),
        (["model", ""], "RequestError: the prompt is empty"),
    ],
)
def test_errors_are_one_line_without_a_traceback(arguments, message):
    command = [sys.executable, "-m", "autodeploy", "generate", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith(message) and "Traceback" not in done.stderr
