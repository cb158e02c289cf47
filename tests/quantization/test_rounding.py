"""`quantization`, which rounds a 16-bit checkpoint while it loads."""

import pytest
import torch

from autodeploy import CheckpointError, ConfigError, auto_deploy, build_graph
from autodeploy.checkpoint.quantization.rounded import rounded
from autodeploy.checkpoint.recipes import Stored
from autodeploy.formats import FP8, NVFP4
from tests.checkpoint.test_loading import edit_config
from tests.custom_ops.weights import FORMATS
from tests.gpu.test_full_size import MODELS
from tests.models import SMALL, Exporter, assert_serves, exported, relative_error, tiny_model
from tests.quantization.fixtures import CHECKPOINTS, copy_of, formats


def round_trip(weight, format):
    recipe = rounded(Stored("w", tuple(weight.shape), weight.dtype), format)
    return recipe.materialize({"w": weight}, weight.device)


@pytest.mark.parametrize(
    ("format", "error"),
    [("fp8", 0.027), ("block_fp8", 0.027), ("nvfp4", 0.096), ("mxfp4", 0.12), ("int4", 0.1)],
)
def test_the_error_is_what_the_format_costs(format, error):
    weight = torch.randn(3, 40, 352) / 50
    weight[0, 0] = 0
    found = round_trip(weight, FORMATS[format])
    assert 0.85 * error < relative_error(found, weight) < error and not found[0, 0].any()


def test_fp4_rounds_to_the_nearest_and_ties_to_the_even_code():
    given = [6, -0.2, 0.25, 0.3, 0.75, -1.25, 1.3, 1.75, 2.5, -2.6, 3.5, 3.4, 5, 5.1, -6, 0]
    wanted = [6, 0, 0, 0.5, 1, -1, 1.5, 2, 2, -3, 4, 3, 4, 6, -6, 0]
    weight = torch.tensor([given, [6 * 448] * 16])  # so that every scale of the first row is 1
    assert round_trip(weight, NVFP4)[0].tolist() == wanted


@pytest.mark.parametrize(
    ("model_type", "name", "format"),
    [
        ("llama", "nvfp4", NVFP4),
        ("gpt2", "fp8", FP8),
        ("qwen2_moe", "fp8", FP8),
        ("gpt_oss", "nvfp4", NVFP4),
    ],
)
def test_every_layer_but_the_head_and_the_routers_is_rounded(model_type, name, format):
    model = tiny_model(model_type, **{"head_dim": ...} if model_type == "gpt2" else {})
    original = Exporter(model)
    with original.deploy(quantization=name) as llm:
        assert set(formats(llm)[:-1]) - {None} == {name} and formats(llm)[-1] is None
        for key, weight in model.named_parameters():
            if (
                weight.ndim > 1
                and any(part in key for part in ("_proj", ".c_"))
                and "bias" not in key
            ):
                stored_across = ".c_" in key or (model_type == "gpt_oss" and weight.ndim == 3)
                matrix = weight.mT if stored_across else weight
                matrix.copy_(round_trip(matrix, format))
        assert_serves(llm, model)


def test_nothing_is_rounded_unless_it_is_asked_for():
    with exported().deploy() as llm:
        assert not any(formats(llm)) and llm.engine.runner.caches[0].dtype == torch.float32


def test_a_width_that_the_format_cannot_hold_is_named_and_can_be_left_out():
    exporter = Exporter(tiny_model(intermediate_size=72))
    with pytest.raises(CheckpointError, match=r"layers\.0\.mlp\.down_proj\.weight has rows of 72"):
        exporter.deploy(quantization="nvfp4")
    transforms = {"quantize_weights": {"ignore": ["down_proj"]}}
    with exporter.deploy(quantization="nvfp4", transforms=transforms) as llm:
        assert formats(llm) == ["nvfp4", "nvfp4", "nvfp4", None] * 2 + [None]


def test_a_quantized_checkpoint_is_never_rounded_again(tmp_path):
    edit_config(undeclared := copy_of("ct-fp8", tmp_path), quantization_config=...)
    with pytest.raises(ConfigError, match="already in fp8"):
        auto_deploy(undeclared, quantization="nvfp4", device="cpu")
    with auto_deploy(CHECKPOINTS / "ct-fp8", quantization="fp8", device="cpu", **SMALL) as llm:
        assert llm.report["quantize_weights"].matches == 0


def test_host_embeddings_must_name_a_table():
    with pytest.raises(
        ConfigError, match=r"'wte' names no table; the model has model\.embed_tokens$"
    ):
        exported().deploy(host_embeddings=["wte"])


def test_llama_8b_in_nvfp4_is_five_chained_kernels_a_layer_and_at_most_6_6_gb():
    graph, report = build_graph(MODELS / "llama-8b-nvfp4", capability=(9, 0), max_seq_len=9216)
    weights = sum(node.meta["recipe"].nbytes for node in graph.graph.find_nodes(op="get_attr"))
    assert 6.0e9 < weights <= 6.6e9
    assert report["fuse_nvfp4_swiglu"].matches == 32
    assert report["enable_dependent_launch"].matches == 5 * 32
