"""Sharded graphs on one GPU: two ranks over gloo, and NCCL with a group of one."""

import copy

import pytest
import torch
import torch.distributed as dist

from autodeploy import auto_deploy
from autodeploy.parallel.group import Group
from tests.models import (
    SMALL,
    STREAMS,
    Exporter,
    assert_matches,
    assert_serves,
    greedy,
    random_prompts,
    tiny_model,
)
from tests.parallel.threads import on_ranks
from tests.quantization.fixtures import CHECKPOINTS, dequantized_model
from tests.tiny import build

BIASED = {"attention_bias": True, "mlp_bias": True}
BY_RANK = {"detect_sharding": {"experts": "rank"}}


def assert_serves_every_way(llm, model):
    assert_serves(llm, model, lengths=[1, 9, 20])
    for lengths in ([9, 13, 5], [7]):  # with no prompt logprobs, so in CUDA graphs if any
        prompts = random_prompts(*lengths, vocab=llm.vocab_size, seed=1)
        for result in llm.generate(prompts, greedy(8, logprobs=3)):
            assert_matches(model, result)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "glm4_moe_lite", "nemotron_h", "modelopt-nvfp4"])
def test_two_processes_share_the_gpu(name):
    if name == "modelopt-nvfp4":
        model = dequantized_model(given := CHECKPOINTS / name)
    else:
        biases = BIASED if name == "llama" else {}
        given = model = build(name) if name == "nemotron_h" else tiny_model(name, **biases)
    settings = {"world_size": 2, "device": "cuda:0", "dtype": "float32"}
    settings["kv_cache_config"] = {"dtype": "float32"}
    settings["transforms"] = STREAMS | BY_RANK if name == "glm4_moe_lite" else {}
    with auto_deploy(given, SMALL, **settings) as llm:
        notes = llm.report["select_kernels"].notes
        assert not any(note.startswith(("linear: ref", "moe: ref")) for note in notes)
        assert not llm.engine.runner.graphs and llm.report["detect_sharding"].matches
        assert llm.memory.available <= torch.cuda.mem_get_info()[1] // 2
        assert_serves_every_way(llm, model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["llama", "glm4_moe_lite"])
def test_the_first_of_two_ranks_alone_with_nccl_in_cuda_graphs(model_type, device):
    """It computes the model in which the other rank's columns are zero."""
    biases = BIASED if model_type == "llama" else {}
    whole = tiny_model(model_type, tie_word_embeddings=True, **biases)
    half = copy.deepcopy(whole)
    for name, weight in half.named_parameters():
        if name.removesuffix(".weight").endswith(("o_proj", "down_proj")):
            weight[..., weight.shape[-1] // 2 :] = 0
    settings = {"world_size": 2, "transforms": STREAMS}
    with on_ranks(Exporter(whole), 1, device=device, **settings) as (llm, _):
        assert bool(llm.engine.runner.graphs) == llm.engine.group.capturable == (device != "cpu")
        assert_serves_every_way(llm, half)


@pytest.mark.gpu
def test_each_nccl_collective_replays_from_a_cuda_graph():
    group = Group(dist.HashStore(), 0, 1, torch.device("cuda:0"), loopback=True)
    x, graph = torch.zeros(1, 3, 8, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        group.broadcast(doubled := x * 2)
        y = group.all_gather(group.all_reduce(doubled), 1)
    x.normal_()
    graph.replay()
    assert torch.equal(y, x * 2) and y.data_ptr() != doubled.data_ptr()
    del graph
    group.close()
