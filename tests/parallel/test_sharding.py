"""The plan, and that the ranks together compute what one process does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autodeploy import explain
from autodeploy.config import Layers
from autodeploy.custom_ops.collectives import COLLECTIVES
from autodeploy.custom_ops.registry import Target
from autodeploy.custom_ops.streams import enter_side_stream, leave_side_stream
from autodeploy.graph.nodes import is_view, op_name, origin, value
from autodeploy.transforms import Pipeline, Report
from autodeploy.transforms.manager import WEIGHT_FREE_STAGES
from tests.models import STREAMS, Exporter, assert_serves, exported, tiny_model
from tests.parallel.threads import on_ranks
from tests.quantization.fixtures import CHECKPOINTS, dequantized_model, formats
from tests.tiny import exported_type

LENGTHS = (1, 9, 20)
H100 = Target(torch.device("cuda"), (9, 0))
BY_RANK = {"detect_sharding": {"experts": "rank"}}


def share_of(exporter, size, rank=0, target=H100, **settings):
    module, report = exporter.exported.copy_graph(), Report()
    module.meta["rank"] = rank
    pipeline = Pipeline(Layers({"world_size": size}, settings))
    pipeline.run(module, exporter.exported, target, report, WEIGHT_FREE_STAGES)
    return module, report


def recipes(module):
    return [node.meta["recipe"] for node in module.graph.find_nodes(op="get_attr")]


def plan(report):
    return {note.partition(" (")[0].partition(" x")[0] for note in report["detect_sharding"].notes}


def reasons(report):
    return {
        site.module.rpartition(".")[2]: site.reason for site in report["detect_sharding"].declined
    }


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("model_type", "split"),
    [
        ("llama", {"MLP by columns"}),
        ("qwen3_moe", {"experts by columns"}),
        ("glm4_moe_lite", {"MLP by columns", "experts by columns"}),
        ("nemotron_h", {"MLP by columns", "experts by columns"}),
    ],
)
def test_ranks_give_transformers_logprobs(model_type, split, size):
    exporter = (exported_type if model_type == "nemotron_h" else exported)(model_type)
    with on_ranks(exporter, size) as (llm, _):
        assert_serves(llm, exporter.model, LENGTHS)
        if model_type == "nemotron_h" and size == 2:
            split = split | {"recurrence by heads"}
        elif model_type == "nemotron_h":
            assert reasons(llm.report)["out_proj"] == "2 norm groups do not divide among 4 ranks"
        assert plan(llm.report) == split | {"attention by heads", "head by vocabulary"}


@pytest.mark.parametrize(
    ("name", "size", "split"),
    [
        ("modelopt-nvfp4", 2, "MLP by columns"),
        ("modelopt-nvfp4", 4, "MLP by columns"),
        ("awq-moe", 2, "attention by heads"),
        ("block-fp8-mla", 2, "head by vocabulary"),
        ("mxfp4-moe", 2, "experts by columns"),
    ],
)
def test_quantized_weights_split_and_stay_quantized(name, size, split):
    cache = {"dtype": "float32", "tokens_per_block": 4}
    with on_ranks(Exporter(CHECKPOINTS / name), size, kv_cache_config=cache) as (llm, _):
        assert_serves(llm, dequantized_model(CHECKPOINTS / name), LENGTHS)
        assert split in plan(llm.report) and any(formats(llm))
        assert not llm.report["keep_weights_quantized"].declined


@pytest.mark.parametrize("transforms", [{}, BY_RANK], ids=["columns", "rank"])
def test_biases_of_attention_and_experts_count_once_and_sinks_follow_their_heads(transforms):
    exporter = exported("gpt_oss")
    with on_ranks(exporter, 2, transforms=transforms) as (llm, _):
        assert_serves(llm, exporter.model, LENGTHS)
        assert f"experts by {'rank' if transforms else 'columns'}" in plan(llm.report)


def test_one_projection_for_q_k_and_v_with_alibi_and_a_tied_head():
    exporter = exported_type("bloom")
    with on_ranks(exporter, 2) as (llm, _):
        assert_serves(llm, exporter.model, LENGTHS)
        assert plan(llm.report) == {"attention by heads", "MLP by columns"}
        assert "tied to the embedding" in reasons(llm.report)["lm_head"]


def test_what_does_not_divide_is_replicated_with_the_reason():
    sizes = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    exporter = Exporter(tiny_model(vocab_size=271, num_hidden_layers=1, **sizes))
    with on_ranks(exporter, 2) as (llm, _):
        assert_serves(llm, exporter.model, LENGTHS)
        assert plan(llm.report) == {"MLP by columns"}
        assert reasons(llm.report)["o_proj"] == "9 heads do not divide among 2 ranks"
        assert reasons(llm.report)["lm_head"].startswith("271 tokens of the vocabulary do not")


@pytest.mark.parametrize(
    ("name", "size", "reason"),
    [("gptq-reordered", 2, "`desc_act`"), ("block-fp8", 4, "are not whole blocks of")],
)
def test_a_quantized_block_is_never_cut(name, size, reason):
    _, report = share_of(Exporter(CHECKPOINTS / name), size, rank=size - 1)
    assert reason in reasons(report)["down_proj"]


class Reads(TorchDispatchMode):
    """Counts the bytes that are copied out of a checkpoint's tensors."""

    def __init__(self, tensors):
        super().__init__()
        self.stored, self.nbytes = {x.untyped_storage().data_ptr() for x in tensors.values()}, 0

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if op is torch.ops.aten.copy_.default:
            self.nbytes += args[1].nbytes * (args[1].untyped_storage().data_ptr() in self.stored)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "modelopt-nvfp4"])
def test_each_of_two_ranks_reads_and_holds_about_half(name):
    exporter = Exporter(CHECKPOINTS / name) if "-" in name else exported(name)
    tensors, found = exporter.exported.tensors, []
    for size, rank in ((1, 0), (2, 0), (2, 1)):
        module, _ = share_of(exporter, size, rank)
        weights = [r for r in recipes(module) if r.stored_names() and "embed_tokens" not in r.name]
        with Reads(tensors) as reads:
            held = sum(
                weight.materialize(tensors, torch.device("cpu")).nbytes for weight in weights
            )
        found.append(torch.tensor([held, reads.nbytes]))
    shares = torch.stack(found[1:]) / found[0]
    assert shares.min() >= 0.5 and shares.max() <= 0.55


def test_a_dense_layer_is_still_five_kernels_and_the_chain_restarts_after_each_collective():
    module, _ = share_of(exported(), 2)
    layer = [n for n in module.graph.nodes if not is_view(n) and ".1." in origin(n).module + "."]
    launches = [(op_name(n), "pdl" in n.kwargs) for n in layer if op_name(n) != "select_rows"]
    assert launches == [
        ("linear", False), ("paged_attention", True), ("linear", True), ("all_reduce", False),
        ("linear", False), ("linear", True), ("all_reduce", False),
    ]  # fmt: skip
    (logits,) = module.graph.output_node().all_input_nodes
    assert op_name(logits) == "all_gather"  # of the wanted rows only


@pytest.mark.parametrize(
    ("model_type", "size", "collectives"),
    [("glm4_moe_lite", 2, 5), ("qwen2_moe", 2, 5), ("qwen2_moe", 5, 2)],
    ids=["latent", "gated_shared_expert", "only_the_shared_expert_divides"],
)
def test_with_both_stream_passes_all_ranks_exchange_in_one_order_on_the_main_stream(
    model_type, size, collectives
):
    orders = []
    for rank in (0, size - 1):
        module, report = share_of(exported(model_type), size, rank, transforms=STREAMS)
        assert report["multi_stream_moe"].matches and report["fuse_moe"].matches
        assert bool(report["multi_stream_mla_attn"].matches) == (model_type == "glm4_moe_lite")
        order, aside = [], False
        for node in module.graph.nodes:
            aside = node.target is enter_side_stream or (
                aside and node.target is not leave_side_stream
            )
            if node.target in COLLECTIVES:
                assert not aside
                order.append((op_name(node), origin(node).module, value(node).shape[-1]))
        orders.append(order)
    assert orders[0] == orders[1] and len(orders[0]) == collectives


def test_the_stream_passes_change_no_result():
    exporter = exported("glm4_moe_lite")
    with on_ranks(exporter, 2, transforms=STREAMS | BY_RANK) as (llm, _):
        assert_serves(llm, exporter.model, LENGTHS)


def test_explain_shows_the_plan_a_ranks_memory_and_the_bytes_exchanged():
    found = explain(exported().model, gpu="h100", world_size=4, dtype="float32")
    assert found.memory.weights == sum(r.nbytes for r in recipes(share_of(exported(), 4, 3)[0]))
    for text in (str(found), found.html()):
        assert "attention by heads (1 of 4, with keys 1 of 2) x2" in text
        assert "5 collectives: 1 KiB for each token, and 1.062 KiB for each row of logits" in text


def test_one_rank_leaves_the_graph_alone():
    entry = share_of(exported(), 1)[1]["detect_sharding"]
    assert not (entry.changed or entry.declined or entry.notes)
