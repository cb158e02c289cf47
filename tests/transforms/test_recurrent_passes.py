"""Near misses of the passes around a recurrence. tests/test_hybrids.py has their hits."""

import torch
import torch.nn.functional as F

from tests.models import Exporter, assert_serves
from tests.tiny import build
from tests.transforms.harness import Rewritten, normalised


class OneGateForEachHead(torch.nn.Module):
    def forward(self, x, gate):
        return normalised(x) * F.silu(gate[..., :1])


def test_a_broadcast_gate_and_a_shared_bias_are_left_alone():
    model = build("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"])
    layer = model.model.layers[0].linear_attn
    layer.norm, layer.dt_bias = OneGateForEachHead(), torch.nn.Parameter(torch.ones(1), False)
    with Exporter(model).deploy() as llm:
        (gate,) = llm.report["match_gated_rmsnorm_pattern"].declined
        (bias,) = llm.report["fold_delta_gates"].declined
        assert "one value for each" in gate.reason and "for each head" in bias.reason
        assert_serves(llm, model, lengths=(1, 20))


def test_only_what_depends_on_weights_alone_is_precomputed():
    found = Rewritten(
        ["precompute_weights"], lambda x, y, z, a, b: x * -a.exp() + (b * y).exp(), a=(16,), b=(16,)
    )
    assert found.matches == 1 and sorted(found.ops) == ["add", "exp", "mul", "mul"]


def test_a_large_weight_is_not_copied(monkeypatch):
    monkeypatch.setattr("autodeploy.transforms.fusion.precompute_weights.MAX_VALUES", 15)
    assert not Rewritten(["precompute_weights"], lambda x, y, z, a: x * a.exp(), a=(16,)).matches
