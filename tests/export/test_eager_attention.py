"""Attention that a model spells out."""

import pytest
import torch
import torch.nn.functional as F

from autodeploy import UnsupportedModelError
from tests.models import Exporter, assert_serves, tiny_model
from tests.tiny import build


class OwnAttention(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, hidden_states, **others):
        q = hidden_states.unflatten(-1, (4, 16)).transpose(1, 2)
        return self.attend(q, q.sin(), q.cos()).transpose(1, 2).flatten(2), None


def model_with(attend):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].self_attn = OwnAttention(attend)
    return model


def distances(x):
    positions = torch.arange(x.shape[2])
    return positions[:, None] - positions


def causal(change=lambda scores: scores, after=lambda weights: weights):
    def attend(q, k, v):
        hidden = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        return after(change(q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1)) @ v

    return attend


def windowed_sdpa(q, k, v):
    mask = (distances(q) >= 0) & (distances(q) < 5)
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], mask, scale=0.4, enable_gqa=True)


@pytest.mark.parametrize(
    ("attend", "scale", "window"),
    [
        (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), 0.25, None),
        (windowed_sdpa, 0.4, 5),
        (causal(lambda scores: scores / 8 * 3 + 2), 0.375, None),
        (causal(lambda s: s - distances(s) * torch.arange(4.0)[:, None, None] / 8), 1, None),
    ],
)
def test_spellings(attend, scale, window):
    model = model_with(attend)
    with Exporter(model).deploy() as llm:
        (site,) = llm.graph.meta["attention_sites"]
        assert (site.options.scale, site.options.window) == (pytest.approx(scale), window)
        assert llm.report["match_eager_attention"].matches == 1
        assert_serves(llm, model)


@pytest.mark.parametrize(
    ("attend", "cause"),
    [
        (F.scaled_dot_product_attention, "mask is not causal"),
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, "mask is not causal"),
        (causal(torch.tanh), "applies `tanh`"),
        (causal(lambda s: s * s), "bias or a scale"),
        (causal(lambda s: 1 / s), "applies `reciprocal`"),
        (causal(lambda s: torch.maximum(s, torch.zeros(()))), "bias or a scale"),
        (causal(lambda s: s + (distances(s) == 40)), "bias or a scale"),
        (causal(lambda s: s - distances(s).clamp(max=30) / 4), "bias or a scale"),
        (causal(lambda s: s * (distances(s) + 1)), "bias or a scale"),
        (causal(lambda s: s / s.shape[-1]), "bias or a scale"),
        (causal(lambda s: s * torch.arange(1.0, 5)[:, None, None]), "bias or a scale"),
        (causal(lambda s: s.masked_fill(distances(s) > s.shape[-1] - 3, -1e9)), "number of tokens"),
        (causal(after=lambda weights: weights * 2), "do not go straight"),
    ],
)
def test_near_misses_are_refused(attend, cause):
    with pytest.raises(UnsupportedModelError, match=rf"layers\.0\.self_attn.*{cause}"):
        Exporter(model_with(attend))


@pytest.mark.parametrize(
    ("model_type", "changes", "kv_heads", "windows"),
    [
        ("bloom", {"n_layer": 1}, 4, [None]),
        ("falcon", {"num_hidden_layers": 1}, 2, [None]),
        (
            "gpt_neo",
            {"num_layers": 2, "attention_types": [[["global", "local"], 1]]},
            4,
            [None, 16],
        ),
    ],
)
def test_models(model_type, changes, kv_heads, windows):
    model = build(model_type, **changes)
    with Exporter(model).deploy() as llm:
        sites = llm.graph.meta["attention_sites"]
        assert [(s.kv_heads, s.options.window) for s in sites] == [(kv_heads, w) for w in windows]
        assert_serves(llm, model)
