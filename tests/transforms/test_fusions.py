import pytest
import torch
import torch.nn.functional as F

from autodeploy.graph.nodes import is_view, op_name
from tests.models import Exporter, assert_serves, exported, tiny_model
from tests.transforms.harness import Rewritten, normalised

MATCH = ["match_linear_pattern", "match_rmsnorm_pattern", "match_swiglu_pattern"]
ADD_NORM = [*MATCH, "fuse_add_rms_norm"]
SQUARE = (16, 16)


def test_gemms_with_and_without_biases_fuse():
    def function(x, y, z, q, k, v, b):
        return torch.cat((F.linear(x, q).sin(), F.linear(x, k, b), F.linear(y, v)), -1)

    result = Rewritten([*MATCH, "fuse_gemms"], function, q=(8, 16), k=(4, 16), v=(4, 16), b=(4,))
    assert (result.matches, result.ops.count("linear")) == (1, 2)


def test_gemms_do_not_copy_a_shared_weight():
    def function(x, y, z, a, b):
        return F.linear(x, a) + F.linear(x, b) + F.linear(y, a)

    assert Rewritten([*MATCH, "fuse_gemms"], function, a=SQUARE, b=SQUARE).declined("held twice")


@pytest.mark.parametrize("before", [[], ["fuse_gemms"]])
def test_swiglu_fuses_before_or_after_the_gemms(before):
    def function(x, y, z, gate, up, b):
        return F.silu(F.linear(x, gate)) * F.linear(x, up, b)

    passes = [*MATCH, *before, "fuse_swiglu"]
    assert Rewritten(passes, function, gate=SQUARE, up=SQUARE, b=(16,)).ops == ["linear"]


def test_swiglu_near_misses():
    def gate_used_again(x, y, z, gate, up):
        return F.silu(g := F.linear(x, gate)) * F.linear(x, up) + g

    def spare_outputs(x, y, z, w):
        return F.silu((both := F.linear(x, w))[..., :4]) * both[..., 4:8]

    passes = [*MATCH, "fuse_swiglu"]
    assert Rewritten(passes, gate_used_again, gate=SQUARE, up=SQUARE).declined("also used by")
    assert Rewritten(passes, spare_outputs, w=SQUARE).declined("outputs besides")


def test_fold_activation():
    passes = [*MATCH, "fold_activation"]
    assert Rewritten(passes, lambda x, y, z, w: F.gelu(F.linear(x, w)), w=SQUARE).ops == ["linear"]
    used_again = Rewritten(passes, lambda x, y, z, w: F.gelu(h := F.linear(x, w)) + h, w=SQUARE)
    assert used_again.declined("also used by")


def sum_used_before_the_norm(x, y, z, a, b):
    total = x + y
    early = total.sin()
    return early + normalised(total) * a


def cast_used_elsewhere(x, y, z, a, b):
    cast = (x + y).to(torch.bfloat16)
    return cast.cos() + normalised(cast) * a


def cast_shared_by_two_norms(x, y, z, a, b):
    total = x + y
    cast = total.to(torch.bfloat16)
    return normalised(cast) * a + normalised(cast, 0.5) * b + total


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "function", [sum_used_before_the_norm, cast_used_elsewhere, cast_shared_by_two_norms]
)
def test_add_norm_leaves_other_users_the_right_values(function, dtype):
    result = Rewritten(ADD_NORM, function, dtype=dtype, a=(16,), b=(16,))
    assert result.matches == result.ops.count("add_rms_norm") == 1
    assert result.exact


def test_a_float32_one_plus_weight_norm_on_bfloat16_is_the_same_fused_or_not():
    def function(x, y, z, w):
        return (normalised(x + y) * (1 + w)).type_as(x)

    for passes, op in ((MATCH, "rms_norm"), (ADD_NORM, "add_rms_norm")):
        result = Rewritten(passes, function, dtype=torch.bfloat16, w=torch.randn(16) / 100)
        assert op in result.ops and result.exact


def test_add_norm_declines_a_bias():
    assert Rewritten(ADD_NORM, lambda x, y, z, b: normalised(x + b), b=(16,)).declined("broadcasts")


def test_fold_residual():
    def function(x, y, z, w):
        return (y + F.linear(x, w)).sin()

    passes = [*ADD_NORM, "fold_residual"]
    assert Rewritten(passes, function, w=SQUARE).ops == ["linear", "sin"]
    broadcast = Rewritten(passes, lambda x, y, z, w: F.linear(x, w) + y[..., :1], w=SQUARE)
    assert broadcast.declined("same shape")


def test_fold_norm_with_an_add_whose_sum_is_used_earlier():
    def function(x, y, z, w):
        total = x + y
        return total.sin() * F.linear(normalised(total), w)

    result = Rewritten([*ADD_NORM, "fold_norm"], function, w=SQUARE)
    assert [op for op in result.ops if op != "getitem"] == ["linear", "sin", "mul"]


def test_fold_norm_near_misses():
    def two_readers(x, y, z, w):
        return F.linear(normed := normalised(x), w) * normed

    def changes_dtype(x, y, z, w):
        return F.linear(normalised(x.bfloat16()), w)

    assert Rewritten([*MATCH, "fold_norm"], two_readers, w=SQUARE).declined("also used by")
    assert Rewritten([*MATCH, "fold_norm"], changes_dtype, w=SQUARE).declined("changes the dtype")


def test_rope_is_not_folded_when_queries_and_keys_turn_differently(monkeypatch):
    from transformers.models.llama import modeling_llama

    rotate = modeling_llama.apply_rotary_pos_emb

    def differently(q, k, cos, sin):
        return rotate(q, k, cos, sin)[0], rotate(q, k, sin, cos)[1]

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", differently)
    model = tiny_model()
    with Exporter(model).deploy() as llm:
        assert [site.reason for site in llm.report["fold_rope"].declined] == [
            "queries and keys are rotated differently"
        ] * 2
        assert "declined 2 at model.layers.*.self_attn: queries and" in str(llm.report)
        assert_serves(llm, model)


def test_matches_on_a_whole_model():
    with exported("qwen3").deploy() as llm:
        matches = {name: entry.matches for name, entry in llm.report.items()}
        kernels = [op_name(node) for node in llm.graph.graph.nodes if not is_view(node)]
    expected = {"match_rmsnorm_pattern": 9, "fuse_add_rms_norm": 4, "fold_norm": 5}
    expected |= dict.fromkeys(("fuse_gemms", "fuse_swiglu", "fold_rope", "fold_qk_norm"), 2)
    expected |= {"tabulate_positions": 2, "gather_logits_before_lm_head": 1}
    assert matches.items() >= expected.items()
    last_layer = ["paged_attention", "select_rows", "linear", "select_rows", "linear", "linear"]
    assert kernels[-7:] == [*last_layer, "linear"]


def test_a_position_table_that_would_be_huge_is_declined():
    model = tiny_model(max_position_embeddings=2**22 + 1, num_hidden_layers=1)
    with Exporter(model).deploy() as llm:
        assert "lower max_seq_len" in llm.report["tabulate_positions"].declined[0].reason
        assert_serves(llm, model)
