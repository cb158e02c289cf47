"""A real server on loopback, in a thread of the test's process."""

import copy
import functools
import http.client
import json
import threading
import time
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from autodeploy import AutoDeployError
from autodeploy.server.run import Server, bind
from autodeploy.server.settings import Settings
from tests.models import byte_tokenizer, exported

HELLO = [{"role": "user", "content": "hi"}]
GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}

CHAT_TEMPLATE = (
    "<s>{{ mood }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant:",
    "fields": {
        "content": {},
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<call>", "close": "</call>", "content": "json", "repeats": True},
    },
}


@functools.cache
def tool_tokenizer():
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.add_tokens(["<call>"], special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def deploy(**settings):
    return exported().deploy(tokenizer=tool_tokenizer(), **settings)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Caller:
    def __init__(self, port, key="none"):
        self.port = port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=120
        )
        self.complete = self.client.completions.create
        self.chat = self.client.chat.completions.create

    def send(self, path, body=None, **headers):
        """The connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        return read(self.send(path, body, **headers))

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {":".join([s.name, *s.labels.values()]): s.value for s in samples}


def read(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


def events(stream):
    """The chunks of a whole stream, which must end properly."""
    *lines, done, rest = stream.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


class Served(Caller):
    def __init__(self, llm, name="tiny", **settings):
        self.llm, self.server, self.failure = llm, Server(llm, Settings(name, **settings)), None
        listener = bind("127.0.0.1", 0)
        super().__init__(listener.getsockname()[1])
        self.thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        self.thread.start()
        wait_for(lambda: self.server.started)

    def _run(self, listener):
        try:
            self.server.run([listener])
        except AutoDeployError as error:
            self.failure = error

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.server.should_exit = True
        self.thread.join(60)
        assert not self.thread.is_alive()

    def wait_until_idle(self):
        wait_for(lambda: self.llm.engine.idle and not self.server.service.open_completions)
        assert self.llm.stats.free_pages == self.llm.stats.total_pages


@contextmanager
def around_steps(llm, wrapper):
    runner = llm.engine.runner
    runner.run = functools.partial(wrapper, runner.run)
    try:
        yield
    finally:
        del runner.run


def saying(llm, text):
    """Meanwhile the model emits `text`, and then its end-of-text token."""
    script = [*llm.tokenize(text, add_special_tokens=False), llm.tokenizer.eos_token_id]

    def scripted(run, batch):
        logits = run(batch)
        for row, work in enumerate(batch):
            if work.samples:
                logits[row, script[work.end - work.sequence.prompt_length]] = 99
        return logits

    return around_steps(llm, scripted)


class Gate:
    """Holds the engine in step number `held` until it is opened."""

    def __init__(self, held):
        self.held, self.steps = held, 0
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, run, batch):
        self.steps += 1
        if self.steps == self.held:
            self.reached.set()
            self.opened.wait(60)
        return run(batch)


@contextmanager
def holding(llm, step):
    with around_steps(llm, gate := Gate(step)):
        try:
            yield gate
        finally:
            gate.opened.set()
