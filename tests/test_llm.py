"""The public interface: inputs, threads, asyncio, interruptions and closing."""

import asyncio
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from autodeploy import AutoDeployError, RequestError
from tests.models import (
    VOCAB,
    assert_matches,
    assert_serves,
    byte_tokenizer,
    exported,
    greedy,
    random_prompts,
)


@pytest.fixture
def llm():
    with exported().deploy(tokenizer=byte_tokenizer()) as llm:
        yield llm


def wait_until_idle(llm):
    deadline = time.monotonic() + 60
    while not llm.engine.idle and time.monotonic() < deadline:
        time.sleep(0.005)
    assert llm.stats.free_pages == llm.stats.total_pages


def count_steps(llm, before_step=lambda number: None):
    steps, run = [], llm.engine.runner.run

    def run_and_count(batch):
        steps.append(len(batch))
        before_step(len(steps))
        return run(batch)

    llm.engine.runner.run = run_and_count
    return steps


def hold_step_until_cancelled(llm, held, then=lambda: None):
    """Keep the engine in one step until a cancellation is queued, however slow the machine."""
    cancelled, cancel = threading.Event(), llm.engine.cancel
    llm.engine.cancel = lambda completions: (cancel(completions), cancelled.set())
    return count_steps(llm, lambda number: number == held and (then(), cancelled.wait(60)))


def test_ids_may_be_lists_arrays_or_tensors(llm):
    (ids,) = random_prompts(9)
    forms = [ids, tuple(ids), np.array(ids, np.uint16), torch.tensor(ids), list(np.array(ids))]
    results = [llm.generate(form, greedy())[0] for form in [*forms, torch.tensor([ids])]]
    results += llm.generate(forms, greedy())
    assert len(results) == 11
    assert all((r.prompt_token_ids, r.outputs) == (ids, results[0].outputs) for r in results)
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([5, VOCAB], {}, f"id {VOCAB}, outside the vocabulary of {VOCAB}"),
        ([5, -1], {}, "id -1"),
        ([5] * 256, {}, "256 tokens, and max_seq_len is 256"),
        ("x" * 10**6, {}, "1000000 characters"),
        ([1.5], {}, "text or a flat list"),
        ([5, [6]], {}, "text or a flat list"),
        (None, {}, "text or a flat list"),
        ("\ud800", {}, "not valid Unicode"),
        ([5], {"logit_bias": {VOCAB: 1}}, "logit_bias has the id"),
        ([5], {"stop_token_ids": [VOCAB]}, "stop_token_ids has the id"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_request_is_refused_and_harms_nothing(llm, prompt, fields, cause):
    with pytest.raises(RequestError, match=f"prompt 1: .*{cause}"):
        llm.generate(["fine", prompt], [greedy(), greedy(**fields)])
    with pytest.raises(RequestError, match=cause):
        llm.stream(prompt, greedy(**fields))
    assert_serves(llm, exported().model, lengths=[5])


def test_generation_stops_at_the_end_of_the_context(llm):
    (result,) = llm.generate(random_prompts(253), greedy(10**12, logprobs=1))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (3, "length")
    assert_matches(exported().model, result)


@pytest.mark.parametrize("step", [1, 3, 9], ids=["prefill", "mixed", "decode"])
def test_ctrl_c_cancels_and_the_next_call_works(llm, step):
    main = threading.main_thread().ident
    if threading.get_ident() != main:
        pytest.skip("signals go to the main thread")
    steps = hold_step_until_cancelled(llm, step, lambda: signal.pthread_kill(main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(random_prompts(20, 20, 20, 20, 20), greedy(200))  # the fifth has to queue
    wait_until_idle(llm)
    assert len(steps) == step
    assert_serves(llm, exported().model)


def test_leaving_a_stream_frees_its_pages(llm):
    steps = hold_step_until_cancelled(llm, 2)
    for _ in llm.stream([5, 6], greedy(200)):
        break
    wait_until_idle(llm)
    assert len(steps) <= 2


def test_asyncio(llm):
    prompts = random_prompts(5, 30)

    async def streamed(prompt):
        return "".join([piece.text async for piece in llm.stream_async(prompt, greedy(20))])

    async def together():
        return await asyncio.gather(
            llm.generate_async(prompts, greedy(20)), *map(streamed, prompts)
        )

    results, *texts = asyncio.run(together())
    assert texts == [result.outputs[0].text for result in results]
    assert texts == [result.outputs[0].text for result in llm.generate(prompts, greedy(20))]


def test_a_prepared_generation_gives_what_has_piled_up(llm):
    prompts, params = random_prompts(30, 5), greedy(20, prompt_logprobs=0)

    async def take_twice():
        with llm.prepare(prompts, params) as generation:
            first = await generation.take()
            assert [len(result.prompt_logprobs) for result in generation.results()] == [30, 5]
            await asyncio.to_thread(wait_until_idle, llm)
            rest = await generation.take(pause=3600) if generation.unfinished else []
            assert not generation.unfinished
            return first + rest

    pieces = asyncio.run(take_twice())
    for number, result in enumerate(llm.generate(prompts, params)):
        tokens = [token for at, piece in pieces if at == number for token in piece.token_ids]
        assert tokens == result.outputs[0].token_ids


def test_a_cancelled_task_frees_its_pages(llm):
    async def cancel_in_the_third_step():
        task = asyncio.create_task(llm.generate_async([5, 6], greedy(200)))
        loop = asyncio.get_running_loop()
        steps = hold_step_until_cancelled(llm, 3, lambda: loop.call_soon_threadsafe(task.cancel))
        with pytest.raises(asyncio.CancelledError):
            await task
        return steps

    steps = asyncio.run(cancel_in_the_third_step())
    wait_until_idle(llm)
    assert len(steps) == 3


def test_two_models_serve_several_threads_at_once(llm):
    with exported("gemma2").deploy() as other, ThreadPoolExecutor(4) as pool:
        pairs = [(llm, exported().model), (other, exported("gemma2").model)] * 2
        for done in [pool.submit(assert_serves, *pair) for pair in pairs]:
            done.result()


def test_a_failed_step_reaches_the_caller_and_the_engine_goes_on(llm):
    count_steps(llm, lambda number: 1 / (number - 2))
    with pytest.raises(AutoDeployError, match="ZeroDivisionError"):
        llm.generate(random_prompts(40), greedy())
    assert_serves(llm, exported().model)
    wait_until_idle(llm)


def test_closing_fails_open_requests_and_frees_the_weights(llm):
    engine = llm.engine
    count_steps(llm, lambda number: number > 1 and time.sleep(0.05))
    stream = llm.stream([5, 6], greedy(200))
    next(stream)
    llm.close()
    with pytest.raises(AutoDeployError, match="closed"):
        list(stream)
    with pytest.raises(AutoDeployError, match="closed"):
        llm.generate([5])
    assert engine.idle and all(weight.is_meta for weight in llm.graph.buffers())


def test_dropping_the_model_stops_its_thread():
    before = set(threading.enumerate())
    llm = exported().deploy()
    (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "autodeploy-engine")
    del llm
    gc.collect()
    assert not thread.is_alive()
