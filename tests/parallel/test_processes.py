"""Ranks as users start them. Each process takes seconds to import, so a test checks much."""

import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from autodeploy import AutoDeployError, ConfigError, auto_deploy
from tests.models import (
    SMALL,
    assert_matches,
    assert_serves,
    byte_tokenizer,
    exported,
    greedy,
    reference_logprobs,
)
from tests.test_real_models import PROMPTS, SMOLLM, load

PROMPT = [5, 9, 200, 31, 77]
ON_CPUS = {"device": "cpu", "world_size": 2, **SMALL}
SCRIPT = f"""
import json, sys
from autodeploy import SamplingParams, auto_deploy

llm = auto_deploy(sys.argv[1], **{ON_CPUS})
params = SamplingParams(max_tokens=1, temperature=0, logprobs=5)
(best,) = llm.generate({PROMPT}, params)[0].outputs[0].logprobs
print(json.dumps([(token, entry.logprob) for token, entry in best.items()]), flush=True)
"""
PLUGIN = """
import pathlib
from autodeploy.transforms import Stage, register_pass

@register_pass(Stage.FUSION)
def sign(job):
    rank = job.module.meta["rank"]
    pathlib.Path(__file__).with_name(f"signed-{rank}").touch()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    exported().model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def start(tmp_path):
    paths = {"PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(tmp_path)}
    environment = os.environ | paths | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = []

    def start(*arguments, loopback_by_itself=False):
        unset = {"GLOO_SOCKET_IFNAME"} if loopback_by_itself else set()
        own = {name: text for name, text in environment.items() if name not in unset}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(psutil.Popen([sys.executable, *arguments], env=own, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        for each in (*process.children(True), process) if process.is_running() else ():
            each.kill()
        process.communicate()


def assert_is_transformers(line):
    expected = reference_logprobs(exported().model, PROMPT)[-1]
    tokens, logprobs = zip(*json.loads(line), strict=True)
    assert len(tokens) == 5 and logprobs == pytest.approx(expected[list(tokens)].tolist(), abs=1e-4)


def workers_of(parent):
    """Python may also have started its resource tracker, for a lock that torch makes."""
    return {p for p in parent.children(True) if "resource_tracker" not in " ".join(p.cmdline())}


def has_ended(process, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_a_script_with_no_guard_listens_on_loopback_and_its_worker_dies_with_it(
    folder, start, tmp_path
):
    (script := tmp_path / "script.py").write_text(SCRIPT + "input()\n")
    parent = start(script, folder, loopback_by_itself=True)
    assert_is_transformers(parent.stdout.readline())
    (worker,) = workers_of(parent)
    assert not worker.children()
    sockets = [each for process in (parent, worker) for each in process.net_connections()]
    assert sockets and all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
    assert list(tmp_path.glob("autodeploy-*"))
    parent.kill()
    assert has_ended(worker) and not list(tmp_path.glob("autodeploy-*"))


@pytest.mark.slow
def test_a_model_object_with_a_plugin_and_closing(tmp_path, request):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    model, before = exported("qwen3_moe").model, workers_of(psutil.Process())
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with auto_deploy(model, plugins=[plugin], transforms={"sign": {}}, **ON_CPUS) as llm:
        (worker,) = workers_of(psutil.Process()) - before
        assert_serves(llm, model)
        assert torch.get_num_threads() == 1
    assert not worker.is_running() and torch.get_num_threads() == 2
    assert {path.name for path in tmp_path.glob("signed-*")} == {"signed-0", "signed-1"}


@pytest.mark.slow
def test_a_worker_that_fails_while_building_gives_its_error(folder, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN + "    1 / (rank - 1)\n")
    before = workers_of(psutil.Process())
    with pytest.raises(AutoDeployError, match=r"rank 1.*the pass sign failed.*ZeroDivisionError"):
        auto_deploy(folder, plugins=[plugin], transforms={"sign": {}}, **ON_CPUS)
    assert workers_of(psutil.Process()) <= before


def test_a_model_object_that_cannot_be_sent_is_refused(monkeypatch):
    monkeypatch.setattr(exported().model, "hook", lambda: None, raising=False)
    with pytest.raises(ConfigError, match="pass its folder"):
        auto_deploy(exported().model, **ON_CPUS)


@pytest.mark.slow
def test_the_server_answers_and_exits_when_an_idle_rank_dies(folder, start):
    harness = pytest.importorskip("tests.server.harness")  # it needs the `openai` package
    settings = "--set=world_size=2", "--set=device=cpu"
    server = start("-m", "autodeploy", "serve", folder, "--port=0", "--name=tiny", *settings)
    ports = (re.search(r"http://127.0.0.1:(\d+)", line) for line in server.stderr)
    caller = harness.Caller(int(next(filter(None, ports))[1]))
    assert caller.call("/health")[0] == 200
    (choice,) = caller.complete(
        model="tiny", prompt=PROMPT, max_tokens=1, temperature=0, logprobs=1
    ).choices
    expected = reference_logprobs(exported().model, PROMPT)[-1].max().item()
    assert choice.logprobs.token_logprobs == pytest.approx([expected], abs=1e-4)
    (worker,) = workers_of(server)
    worker.kill()
    assert server.wait(30) == 1
    assert "rank 1 was killed by signal 9" in server.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [None, 0, 1])
def test_two_nodes_under_torchrun(folder, start, tmp_path, victim):
    ending = (
        "" if victim is None else "import time\nwhile not llm.health.failure: time.sleep(0.1)\n"
    )
    (script := tmp_path / "script.py").write_text(SCRIPT + ending + f"llm.generate({PROMPT})\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"
    meeting = "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"
    nodes = [start(*torchrun, *meeting, f"--node-rank={rank}", script, folder) for rank in (0, 1)]
    assert_is_transformers(nodes[0].stdout.readline())
    if victim is None:
        assert [node.wait(60) for node in nodes] == [0, 0] and not nodes[1].stdout.read()
    else:
        nodes[victim].children()[0].kill()
        assert nodes[1 - victim].wait(30) != 0
        assert "the model's ranks have stopped" in nodes[1 - victim].stderr.read()


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_smollm2_whose_heads_do_not_divide(size):
    model = load(SMOLLM, torch.float32)
    with auto_deploy(SMOLLM, device="cpu", world_size=size, max_seq_len=128) as llm:
        entry = llm.report["detect_sharding"]
        assert entry.notes == [f"MLP by columns ({1536 // size} of 1536) x30"]
        assert f"9 heads do not divide among {size} ranks" in {s.reason for s in entry.declined}
        for result in llm.generate(PROMPTS, greedy(8, logprobs=5, prompt_logprobs=1)):
            assert_matches(model, result, tolerance=1e-3)
