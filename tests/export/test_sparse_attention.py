"""Sparse indexers, and the n-gram embeddings that come with some."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from autodeploy import UnsupportedModelError, auto_deploy
from autodeploy.formats.codes import E4M3
from tests.models import (
    SMALL,
    Exporter,
    assert_matches,
    assert_serves,
    greedy,
    random_prompts,
    tiny_model,
)
from tests.tiny import build


@functools.cache
def indexed():
    return Exporter(build("deepseek_v32", num_hidden_layers=2))


def test_an_indexer_in_small_blocks_with_nan_in_unused_rows(monkeypatch):
    module = pytest.importorskip("autodeploy.custom_ops.sparse_attention")
    monkeypatch.setattr(module, "BLOCK_VALUES", 3000)
    with indexed().deploy() as llm:
        states = llm.engine.runner.states
        assert [state[0].numel() for state in states] == [16, 16, 32 + 8, 32 + 8]  # latents
        assert sum(state.nbytes for state in states) == (llm.memory.pages + 1) * llm.memory.page
        for state in states:
            state.fill_(torch.nan)
        assert_serves(llm, indexed().model)


def test_an_indexer_reuses_prefixes():
    with indexed().deploy() as llm:
        results = [llm.generate(random_prompts(30, vocab=256), greedy(logprobs=3))[0] for _ in "12"]
    assert results[1].num_cached_tokens == 28
    assert_matches(indexed().model, results[1])


def test_an_indexer_that_would_keep_every_token_is_dropped():
    with auto_deploy(indexed().model, SMALL, max_seq_len=16, device="cpu") as llm:
        assert llm.report["insert_cached_mla_attention"].matches == 2
        assert_serves(llm, indexed().model, lengths=[5])


def test_indices_from_elsewhere_are_refused():
    def give_indices(module, args, kwargs):
        return args, kwargs | {"indices": kwargs["hidden_states"].topk(4).indices}

    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn.register_forward_pre_hook(give_indices, with_kwargs=True)
    with pytest.raises(UnsupportedModelError, match="not a causal top-k"):
        Exporter(model)


needs_grouped_indexer = pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "create_compression_mask"),
    reason="this version's indexer loops over tokens",
)


@needs_grouped_indexer
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_groups_and_an_fp8_ngram_table_in_a_dozen_shards(tmp_path, device):
    model = build("qwen4_exp_text", split_ngram_parts=12, make_ngram_vocab_size_divisible_by=12)
    ((name, table),) = ((n, m.weight) for n, m in model.named_modules() if "ngram_embedding" in n)
    table.copy_((table * 64).to(E4M3).float() / 64)
    model.save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    shards = {key: (rows * 64).to(E4M3) for key, rows in stored.items() if ".shard_" in key}
    scale = {re.sub(r"shard_.*", "weight_scale", min(shards)): torch.tensor([1 / 64])}
    save_file(stored | shards | scale, file)

    settings = {"device": device, "dtype": "float32", "host_embeddings": [name]}
    with auto_deploy(tmp_path, SMALL, **settings) as llm:
        (held,) = (weight for weight in llm.graph.buffers() if weight.shape == table.shape)
        assert len(shards) == 12 and held.itemsize == 1 and held.is_cpu
        assert_serves(llm, model)
        (result,) = llm.generate([5, 2, 6, 7, 2, 2, 8] * 3, greedy(logprobs=3, prompt_logprobs=3))
        assert_matches(model, result)  # n-grams stop at the end-of-text token, 2


class Hashed(torch.nn.Embedding):
    def forward(self, ids):
        history = torch.cat((ids.new_full((1, 2), 7), ids), 1)
        return F.embedding(self.mix(history)[:, -ids.shape[1] :] % 272, self.weight)


def hashing_model(mix):
    model = tiny_model(num_hidden_layers=1)
    model.model.embed_tokens.__class__, model.model.embed_tokens.mix = Hashed, mix
    return model


def test_a_hash_of_the_last_three_ids():
    model = hashing_model(lambda ids: ids + 3 * ids.roll(1, 1) + 5 * ids.roll(2, 1))
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)


def test_a_hash_of_all_earlier_ids_is_refused():
    with pytest.raises(UnsupportedModelError, match="looks back further than 2 tokens"):
        Exporter(hashing_model(lambda ids: ids.cumsum(1)))
