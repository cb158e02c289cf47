import asyncio
import threading

import pytest

from autodeploy.runtime.pacing import stream_pause
from tests.models import exported, greedy


def test_pauses_grow_with_the_batch_and_differ():
    assert stream_pause(9) == 0 < stream_pause(10) < stream_pause(32) < stream_pause(256) <= 0.05
    assert stream_pause(64) != stream_pause(64)


def test_only_one_short_plain_request_is_built_on_the_event_loop(monkeypatch):
    monkeypatch.setattr("autodeploy.llm.SHORT_PROMPT", 4)
    threads = []
    with exported().deploy() as llm:
        build = llm._requests.build

        def recorded(*arguments):
            threads.append(threading.current_thread())
            return build(*arguments)

        monkeypatch.setattr(llm._requests, "build", recorded)
        for prompts, n in [([5] * 4, 1), ([5] * 5, 1), ([[5], [6]], 1), ([5], 2)]:
            asyncio.run(llm.generate_async(prompts, greedy(1, n=n)))
    assert [thread is threading.main_thread() for thread in threads] == [True, False, False, False]


@pytest.mark.parametrize("interface", ["stream", "stream_async"])
def test_the_first_and_last_pieces_do_not_wait_for_a_pause(monkeypatch, interface):
    pausing, pieces = threading.Event(), []

    async def read_async(stream):
        pieces.extend([piece async for piece in stream])

    def pause_for_an_hour():
        pausing.set()
        return 3600

    def run_once_the_reader_pauses(batch):
        assert batch[0].start == 0 or pausing.wait(60)
        return run(batch)

    with exported().deploy() as llm:
        expected, run = llm.generate([5], greedy())[0].outputs[0].token_ids, llm.engine.runner.run
        monkeypatch.setattr(llm, "stream_pause", pause_for_an_hour)
        monkeypatch.setattr(llm.engine.runner, "run", run_once_the_reader_pauses)
        read = pieces.extend if interface == "stream" else lambda s: asyncio.run(read_async(s))
        stream = getattr(llm, interface)([5], greedy())
        reader = threading.Thread(target=read, args=[stream], daemon=True)
        reader.start()
        reader.join(60)
        assert [piece.token_ids for piece in pieces] == [[token] for token in expected]
