"""Random traffic through the real scheduler, runner and sampler, on a tiny pool."""

import functools

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from autodeploy import SamplingParams
from autodeploy.custom_ops.block_table import tables_of
from autodeploy.runtime.scheduler import Scheduler
from tests.models import exported, greedy, random_prompts

STEMS = random_prompts(24, 24)  # prompts start with part of one, so prefixes are shared
PARAMS = [
    {"temperature": 0},
    {"temperature": 0, "prompt_logprobs": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 1.0},
    {"temperature": 0, "stop_token_ids": list(range(0, 272, 6)), "min_tokens": 1},
    {"temperature": 1.0, "top_p": 0.9, "seed": 1},
]

REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda stem, length, tail: (*stem[:length], *tail),
            st.sampled_from(STEMS),
            st.integers(1, 24) | st.integers(1, 8),
            st.lists(st.integers(3, 9), max_size=3),
        ),
        "kind": st.integers(0, len(PARAMS) - 1),
        "max_tokens": st.integers(1, 12) | st.just(12),  # long answers cause preemptions
        "arrives": st.integers(0, 12),
        "leaves": st.none() | st.none() | st.integers(0, 10),
    }
)
SETTINGS = st.fixed_dictionaries(
    {
        "max_num_tokens": st.sampled_from([3, 16, 32]),
        "max_batch_size": st.sampled_from([2, 8]),
        "enable_block_reuse": st.booleans(),
        "enable_chunked_prefill": st.booleans(),
        "overlaps": st.booleans(),
    }
)
# Hypothesis also draws constants from our source, so how often its own cases preempt varies.
CROWD = [
    {
        "prompt": (3 + n,) * n,
        "kind": n % len(PARAMS),
        "max_tokens": 12,
        "arrives": 0,
        "leaves": None,
    }
    for n in range(1, 9)
]
CROWDED = {
    "max_num_tokens": 16,
    "max_batch_size": 8,
    "enable_block_reuse": True,
    "enable_chunked_prefill": True,
}


def params_of(kind, max_tokens):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **PARAMS[kind])


@functools.cache
def roomy_llm():
    return exported("gemma2").deploy(
        max_num_tokens=64, kv_cache_config={"enable_block_reuse": False}
    )


@functools.cache
def solo(prompt, kind, max_tokens):
    return roomy_llm().generate(list(prompt), params_of(kind, max_tokens))[0]


@functools.cache
def stepped_by_hand(enable_block_reuse, overlaps, **others):
    cache = {"max_tokens": 40, "enable_block_reuse": enable_block_reuse}
    llm = exported("gemma2").deploy(kv_cache_config=cache, **others)
    llm.engine.close()  # its thread, so that the test decides what happens between steps
    llm.engine.overlaps = overlaps
    return llm


def part_at_a_tie(prompt, found, wanted):
    """Whether they first differ where the model's two logits are equal but for float32 rounding."""
    for at, pair in enumerate(zip(found, wanted, strict=False)):
        if pair[0] != pair[1]:
            logits = exported("gemma2").model(torch.tensor([[*prompt, *wanted[:at]]])).logits
            return torch.isclose(*logits[0, -1, list(pair)], rtol=1e-6, atol=0)
    return False


def assert_pages_add_up(scheduler):
    held = {page for sequence in scheduler.running for page in sequence.pages}
    held.discard(scheduler.pool.scratch)
    assert len(held) + scheduler.pool.free == scheduler.pool.size
    assert not any(sequence.pages for sequence in scheduler.waiting)


def test_every_result_equals_its_solo_run_and_no_page_leaks(monkeypatch):
    monkeypatch.setattr("autodeploy.runtime.scheduler.MAX_SCORED_ROWS", 5)
    engines = set()

    @settings(max_examples=150, derandomize=True, database=None, deadline=None)
    @given(st.lists(REQUESTS, min_size=2, max_size=8), SETTINGS)
    @example(CROWD, CROWDED | {"overlaps": False})
    @example(CROWD, CROWDED | {"overlaps": True})
    def run(plans, options):
        whole_prompts_fit = options["max_num_tokens"] == 32
        llm = stepped_by_hand(
            **options | ({} if whole_prompts_fit else {"enable_chunked_prefill": True})
        )
        engines.add(engine := llm.engine)
        requests = llm._requests.build(
            [p["prompt"] for p in plans], [params_of(p["kind"], p["max_tokens"]) for p in plans]
        )
        delivered = []
        for step in range(400):
            for plan, request in zip(plans, requests, strict=True):
                if step == plan["arrives"]:
                    request.completions[0].deliver = delivered.append
                    engine.add(request.completions)
                if plan["leaves"] is not None and step == plan["arrives"] + plan["leaves"]:
                    engine.drop(request.completions)
            engine.step()
            assert_pages_add_up(engine.scheduler)
            assert engine.stats().running <= options["max_batch_size"]
            if step > 12 and engine.idle:
                break
        assert engine.idle and engine.stats().free_pages == engine.stats().total_pages == 20

        for plan, request in zip(plans, requests, strict=True):
            found, wanted = request.result(), solo(plan["prompt"], plan["kind"], plan["max_tokens"])
            output, tokens = found.outputs[0], wanted.outputs[0].token_ids
            assume(not part_at_a_tie(plan["prompt"], output.token_ids, tokens))
            if output.finish_reason is None:
                assert plan["leaves"] is not None
                assert output.token_ids == tokens[: len(output.token_ids)]
                continue
            assert output == wanted.outputs[0]
            assert sum(event is output for event in delivered) == 1
            assert flat(found.prompt_logprobs) == pytest.approx(
                flat(wanted.prompt_logprobs), abs=1e-4
            )

    run()
    assert sum(engine.stats().preemptions for engine in engines) > 10
    assert sum(engine.stats().reused_tokens for engine in engines) > 100


def flat(prompt_logprobs):
    return [entry.logprob for entries in (prompt_logprobs or [])[1:] for entry in entries.values()]


@pytest.mark.parametrize(("chunked", "steps"), [(True, [[6, 10], [4]]), (False, [[10], [10]])])
def test_a_prompt_is_split_only_if_chunked_prefill_is_on(chunked, steps):
    with exported().deploy(enable_chunked_prefill=chunked) as llm:
        seen, run = [], llm.engine.runner.run

        def run_and_record(batch):
            seen.append([work.end - work.start for work in batch])
            return run(batch)

        llm.engine.runner.run = run_and_record
        llm.generate(random_prompts(10, 10), greedy(1))
    assert seen == steps


def test_decodes_come_first_and_the_longest_leads_them():
    llm = stepped_by_hand(False, False, max_num_tokens=32, max_batch_size=8)
    requests = llm._requests.build(random_prompts(3, 9, 5, 2), greedy(4))
    sequences = [request.completions[0].sequence for request in requests]
    scheduler = Scheduler(llm.config, 64, None, tables_of(llm.graph.meta))
    for sequence in sequences[:3]:
        scheduler.add(sequence)
    for work in scheduler.schedule():
        work.sequence.tokens.append(7)
    scheduler.add(sequences[3])
    assert [(w.start, w.end) for w in scheduler.schedule()] == [(9, 10), (5, 6), (3, 4), (0, 2)]
