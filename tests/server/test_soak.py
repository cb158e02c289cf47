"""2,000 requests of every kind at once, on a pool so small that sequences are preempted."""

import gc
import json
import logging
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from autodeploy.runtime.step_buffer import _layout
from tests.models import random_prompts
from tests.server.harness import Served, deploy, events, read, wait_for

ROUNDS, REQUESTS, CLIENTS = 4, 500, 24
SCHEMA = {"type": "array", "items": {"type": "boolean"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "flags", "schema": SCHEMA}}
JUNK = [None, -1, 10**30, 1.5, "", "x", [], [[]], [None], {}, {"type": 1}, True]
FIELDS = ["prompt", "messages", "n", "stop", "logprobs", "tools", "logit_bias", "seed", "top_p"]


def bodies():
    for number, ids in enumerate(random_prompts(*range(1, 41))):
        body = {"temperature": 0, "max_tokens": 1 + number % 9}
        body |= [{}, {"n": 2}, {"stop": "e"}, {"response_format": FORMAT}, {}][number % 5]
        if number % 2:
            yield "/v1/completions", body | {"prompt": [9] * 8 + ids}
        else:
            yield (
                "/v1/chat/completions",
                body | {"messages": [{"role": "user", "content": str(ids[:6])}]},
            )


def texts(answer):
    found = Counter()
    for chunk in events(answer) if isinstance(answer, str) else [answer]:
        for choice in chunk["choices"]:
            text = choice.get("text") or choice.get("delta", choice.get("message", {})).get(
                "content"
            )
            found[choice["index"]] = (found[choice["index"]] or "") + (text or "")
    return found


def test_soak(caplog):
    cache = {"max_tokens": 256}
    with (
        deploy(max_batch_size=16, max_num_tokens=64, kv_cache_config=cache) as llm,
        Served(llm) as served,
    ):
        llm.engine.overlaps = True
        cases = [(path, body, texts(served.call(path, body)[1])) for path, body in bodies()]

        def request(seed):
            draw = random.Random(seed)
            path, body, solo = draw.choice(cases)
            body = body | {"stream": draw.random() < 0.5}
            kind = draw.choices(["fine", "leaves", "cut", "bytes", "junk"], [12, 3, 1, 2, 2])[0]
            data = json.dumps(body).encode()
            if kind == "fine":
                status, answer = served.call(path, data)
                assert (status, texts(answer)) == (200, solo)
            elif kind == "leaves":
                connection = served.send(path, body | {"max_tokens": 150})
                if body["stream"] and draw.random() < 0.7:
                    connection.getresponse().close()
                connection.close()
            elif kind == "cut":
                served.send(path, data[:20], **{"Content-Length": str(len(data))}).close()
            elif kind == "bytes":
                assert read(served.send(path, data[: draw.randrange(len(data))]))[0] == 400
            else:
                junk = {draw.choice(FIELDS): draw.choice(JUNK)}
                assert served.call(path, body | junk)[0] in (200, 400)

        def statuses():
            prefix, metrics = "autodeploy_requests_total:", served.metrics()
            return Counter({k.removeprefix(prefix): metrics[k] for k in metrics if prefix in k})

        sizes = []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for end in range(REQUESTS, ROUNDS * REQUESTS + 1, REQUESTS):
                list(clients.map(request, range(end - REQUESTS, end)))
                wait_for(lambda end=end: statuses().total() == len(cases) + end)
                served.wait_until_idle()
                _layout.cache_clear()  # it is bounded, but how soon it fills depends on timing
                gc.collect()
                sizes.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))

        assert statuses().keys() == {"200", "400", "499"}
        assert llm.stats.preemptions and llm.stats.reused_tokens
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    (first_blocks, first_bytes), *_, (last_blocks, last_bytes) = sizes
    assert last_blocks - first_blocks < (ROUNDS - 1) * REQUESTS  # not even one object a request
    assert last_bytes - first_bytes < 16 << 20
    assert _layout.cache_info().maxsize is not None
