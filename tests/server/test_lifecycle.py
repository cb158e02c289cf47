"""Clients that leave or dawdle, an engine that stalls or dies, and shutting down."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import openai
import pytest

from autodeploy import ConfigError
from autodeploy.cli import app
from autodeploy.server.run import Server, bind
from autodeploy.server.settings import Settings
from tests.models import byte_tokenizer, exported, random_prompts
from tests.server.harness import (
    GREEDY,
    Caller,
    Served,
    around_steps,
    deploy,
    events,
    holding,
    read,
    wait_for,
)

LONG = {"prompt": random_prompts(40)[0], "max_tokens": 200, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_its_pages_at_the_next_step(served, phase, stream):
    step = 1 if phase == "prefill" else 20
    body = LONG | {"prompt": random_prompts(40, seed=step + stream), "stream": stream}
    with holding(served.llm, step) as gate:
        connection = served.send("/v1/completions", body | {"n": 6 if phase == "queued" else 1})
        gate.reached.wait(60)
        assert served.metrics()["autodeploy_sequences_waiting"] == (2 if phase == "queued" else 0)
        connection.close()
        wait_for(lambda: not served.server.service.open_completions)
        gate.opened.set()
        served.wait_until_idle()
    assert gate.steps == step


def test_a_reader_that_takes_nothing_holds_up_nobody(served):
    body = LONG | {"stream": True, "logprobs": 20, "n": 4, "max_tokens": 100}
    connections = served.server.server_state.connections
    others = set(connections)
    with holding(served.llm, 1) as gate:
        slow = served.send("/v1/completions", body)
        gate.reached.wait(60)
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
        (ours,) = connections - others
        ours.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    wait_for(lambda: ours.flow.write_paused and served.llm.engine.idle)
    assert served.llm.stats.free_pages == served.llm.stats.total_pages
    assert served.complete(prompt="x", **GREEDY).usage.completion_tokens == 16
    chunks = events(read(slow)[1])
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 400


def test_long_tokenizations_hold_up_nobody(served, monkeypatch):
    finish = threading.Event()
    monkeypatch.setattr(served.llm, "tokenize", lambda *_: [finish.wait(60)])
    long = [served.send("/tokenize", {"prompt": "x" * 50_000}) for _ in range(40)]
    wait_for(lambda: served.server.service.open_completions == 40)
    assert served.complete(prompt="x", **GREEDY).usage.completion_tokens == 16
    assert served.server.service.open_completions == 40
    finish.set()
    assert all(read(connection)[0] == 200 for connection in long)


@pytest.mark.parametrize(
    ("fields", "on_the_loop"),
    [
        ({}, True),
        ({"n": 2}, False),
        ({"prompt": ["x", "y"]}, False),
        ({"user": "x" * 3000}, False),
        ({"response_format": {"type": "json_object"}}, False),
    ],
)
def test_only_a_short_plain_request_is_prepared_on_the_loop(
    served, monkeypatch, fields, on_the_loop
):
    threads, prepare = [], served.llm.prepare

    def record(*arguments):
        threads.append(threading.current_thread())
        return prepare(*arguments)

    monkeypatch.setattr(served.llm, "prepare", record)
    assert served.call("/v1/completions", {"prompt": "x", "max_tokens": 1} | fields)[0] == 200
    assert (threads == [served.thread]) == on_the_loop


def test_health_fails_while_a_step_stalls(served):
    with Served(served.llm, stall_seconds=0.01) as strict, holding(served.llm, 2) as gate:
        connection = strict.send("/v1/completions", {"prompt": "x", "ignore_eos": True})
        gate.reached.wait(60)
        wait_for(lambda: strict.call("/health")[0] == 503)
        assert served.call("/health")[0] == 200
        gate.opened.set()
        assert read(connection)[0] == 200
        wait_for(lambda: strict.call("/health")[0] == 200)


def test_a_failed_step_is_a_500_and_the_server_goes_on(served):
    with (
        around_steps(served.llm, lambda run, batch: 1 / 0),
        pytest.raises(openai.InternalServerError, match="ZeroDivisionError"),
    ):
        served.complete(prompt="x", stream=True, **GREEDY)
    assert served.complete(prompt="x", **GREEDY).choices and served.call("/health")[0] == 200


def test_when_the_engine_dies_open_requests_get_an_error_and_the_server_ends(monkeypatch):
    with deploy() as llm, Served(llm) as served, holding(llm, 9) as gate:
        stream = served.complete(prompt="x", max_tokens=200, stream=True, **GREEDY)
        gate.reached.wait(60)
        whole = served.send("/v1/completions", LONG)
        wait_for(lambda: not llm.engine._commands.empty())
        monkeypatch.setattr(llm.engine.scheduler, "add", lambda sequence: 1 / 0)
        with monkeypatch.context() as patch:  # so that there is a server left to ask
            patch.setattr(type(served.server), "on_tick", type(served.server).__base__.on_tick)
            gate.opened.set()
            with pytest.raises(openai.APIError, match="engine has died"):
                list(stream)
            assert (read(whole)[0], served.call("/health")[0]) == (500, 503)
        served.thread.join(60)
        assert "ZeroDivisionError" in str(served.failure)


def test_requests_that_outlast_a_shutdown_get_an_error(served):
    with Served(served.llm, shutdown_seconds=0) as ending, holding(served.llm, 9) as gate:
        stream = ending.complete(prompt="x", max_tokens=200, stream=True, **GREEDY)
        gate.reached.wait(60)
        whole = ending.send("/v1/completions", LONG)
        wait_for(lambda: ending.server.service.open_completions == 2)
        ending.server.should_exit = True
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert read(whole)[0] == 503
    served.wait_until_idle()


def test_of_two_servers_that_load_at_once_only_one_claims_the_port(served):
    late = Server(served.llm, Settings("late"))
    late.should_exit = True
    with (
        bind("127.0.0.1", 0) as first,
        pytest.raises(ConfigError, match="cannot listen on"),
        bind(*first.getsockname()) as second,
    ):
        first.listen()
        late.run([second])


@pytest.fixture
def command(tmp_path):
    """Starts `autodeploy serve` after some Python, and returns the process and a caller."""
    exported().model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    processes = []

    def start(setup):
        code = (
            f"import time, autodeploy.cli as c, autodeploy.runtime.engine as e\n{setup}\nc.main()"
        )
        arguments = [sys.executable, "-c", code, "serve", tmp_path, "--port=0", "--name=tiny"]
        environment = os.environ | {"AUTODEPLOY_API_KEY": "sesame"}
        process = subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True)
        processes.append(process)
        ports = (re.search(r"http://127.0.0.1:(\d+)", line) for line in process.stderr)
        return process, Caller(int(next(filter(None, ports))[1]), "sesame")

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_sigterm_lets_a_running_request_finish(command):
    process, caller = command(
        "s = e.Engine.step; e.Engine.step = lambda x: (time.sleep(0.02), s(x))"
    )
    assert caller.call("/v1/models")[0] == 401
    stream = caller.complete(prompt="x", max_tokens=50, stream=True, **GREEDY)
    process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert process.wait(60) == 0


def test_the_command_fails_when_the_engine_dies(command):
    process, caller = command("e.Scheduler.add = None")
    with pytest.raises(openai.InternalServerError, match="engine has died"):
        caller.complete(prompt="x", **GREEDY)
    assert process.wait(60) == 1


def test_the_command_checks_its_options_before_it_loads_a_model(served, tmp_path):
    (template := tmp_path / "t.json").write_text(json.dumps({"fields": {"content": {}}}))
    for options, cause in (
        ([f"--port={served.port}"], "cannot listen on 127.0.0.1"),
        (["--api-key="], "API key is empty"),
        ([f"--response-template={template}"], "t.json is not a response template.*start_anchor"),
    ):
        with pytest.raises(ConfigError, match=cause):
            app(["serve", str(tmp_path), *options], standalone_mode=False)
