"""Rank 0's engine and those who follow it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from autodeploy import AutoDeployError, ConfigError, SamplingParams, ranks, verify
from autodeploy.config import Layers
from autodeploy.deploy import Build
from autodeploy.parallel import group
from autodeploy.transforms import Pipeline
from tests.export.test_length_rope import assert_as_generate, dynamic
from tests.models import (
    SMALL,
    assert_matches,
    assert_serves,
    byte_tokenizer,
    exported,
    greedy,
    random_prompts,
)
from tests.parallel.threads import build_shares, on_ranks


def pipeline(**settings):
    return Pipeline(Layers([SMALL, {"world_size": 2}], settings))


@pytest.mark.parametrize("overlaps", [False, True])
def test_sampling_schemas_aborts_and_preemption_are_as_in_one_process(overlaps):
    prompts = random_prompts(5, 9, 30, 3)
    params = [
        SamplingParams(max_tokens=20, n=3, seed=1, top_k=20, repetition_penalty=1.2),
        greedy(30),
        SamplingParams(json_schema={"type": "string", "maxLength": 6}, temperature=0),
        SamplingParams(json_schema={"enum": [1, 12]}, n=2, seed=0),
    ]
    settings = {"tokenizer": byte_tokenizer(), "kv_cache_config": {"max_tokens": 64}}
    with exported().deploy(**settings) as llm:
        expected = llm.generate(prompts, params)
    with on_ranks(exported(), 2, **settings) as (llm, _):
        llm.engine.overlaps = overlaps
        left = llm.stream(prompts[0], greedy(50))
        next(left)
        left.close()
        found = llm.generate(prompts, params)
        assert llm.stats.preemptions and llm.stats.free_pages == llm.stats.total_pages
    assert [result.outputs for result in found] == [result.outputs for result in expected]


def test_windowed_layers_give_their_pages_to_other_requests():
    exporter = exported("gemma3_text")
    with on_ranks(exporter, 2, kv_cache_config={"max_tokens": 48}) as (llm, shares):
        llm.engine.overlaps = True
        results = llm.generate(random_prompts(30, 21, 9), greedy(16, logprobs=3))
        assert llm.stats.preemptions and all(share.memory.spans[0] for share in shares)
    for result in results:
        assert_matches(exporter.model, result)


def test_every_rank_turns_dynamic_rope_by_the_requests_length():
    with on_ranks(dynamic(), 2) as (llm, _):
        llm.engine.overlaps = True
        results = llm.generate(random_prompts(12, 40), greedy(8, logprobs=0))
    for result in results:
        assert_as_generate(dynamic().model, result)


def test_a_step_whose_message_takes_two_exchanges(monkeypatch):
    monkeypatch.setattr(group, "FRAME", 64)
    with on_ranks(exported(), 2) as (llm, _):
        assert_serves(llm, exported().model, [9, 20])


def test_random_weights_are_those_of_one_process():
    build = Build(exported().model, Pipeline(Layers(SMALL, {"skip_loading_weights": True})))
    random = SimpleNamespace(exported=build.exported, checkpoint=build.checkpoint)
    with build.serve(build.pipeline) as alone, on_ranks(random, 2) as (llm, _):
        found, expected = (
            [step[token].logprob for step in result.outputs[0].logprobs for token in sorted(step)]
            for each in (llm, alone)
            for result in each.generate(random_prompts(9), greedy(logprobs=3))
        )
    assert found == pytest.approx(expected, abs=1e-5)


def test_the_rank_with_the_least_memory_sizes_every_cache(monkeypatch):
    with on_ranks(exported(), 2) as (llm, _):
        plenty = llm.memory
    least = plenty.weights + plenty.working + plenty.page * plenty.pages // 2
    scarce = [2 * least, 1 << 40]  # the two ranks share a device
    monkeypatch.setattr(ranks, "available_memory", lambda device: scarce.pop())
    with on_ranks(exported(), 2) as (_, shares):
        assert shares[0].memory == shares[1].memory and shares[0].memory.pages < plenty.pages


def test_ranks_with_different_settings_are_refused():
    with pytest.raises(ConfigError, match="ranks 0 and 1 differ in their max_num_tokens"):
        build_shares(exported().exported, [pipeline(), pipeline(max_num_tokens=8)])


def test_tools_of_one_process_refuse_several_ranks():
    with pytest.raises(ConfigError, match="world_size must be 1"):
        verify(exported().model, world_size=2)


def test_a_host_that_falls_silent_ends_the_wait_for_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(group, "SILENCE", timedelta(seconds=3))
    beat, store, done = group.Group._beat, dist.HashStore(), threading.Event()
    monkeypatch.setattr(
        group.Group, "_beat", lambda self, heart: done.wait() if self.rank else beat(self, heart)
    )
    with ThreadPoolExecutor(2) as pool:
        cpu = torch.device("cpu")
        first, silent = pool.map(lambda r: group.Group(store, r, 2, cpu, loopback=False), (0, 1))
    start = time.monotonic()
    with pytest.raises(AutoDeployError, match="rank 0 failed, or lost another"):
        first.all_reduce(torch.ones(4))
    assert time.monotonic() - start < 30
    done.set()
    first.close()
    silent.close()
