"""Experts that bypass transformers' interface."""

import pytest
import torch

from autodeploy import UnsupportedModelError
from tests.models import Exporter, assert_serves
from tests.tiny import build

ONE = {"num_hidden_layers": 1}
SMALLER = {
    "llama4_text": ONE | {"num_experts_per_tok": 2},  # every expert runs on every token
    "dbrx": {"n_layers": 1},  # a loop over the chosen experts
    "longcat_flash": {"num_layers": 1, "num_hidden_layers": 2},  # of which some are identities
    "jetmoe": ONE,  # rows sorted by expert
}


@pytest.mark.parametrize("model_type", SMALLER)
def test_they_become_the_moe_op(model_type):
    model = build(model_type, **SMALLER[model_type])
    exporter = Exporter(model)
    for enabled in (True, False):
        with exporter.deploy(transforms={"match_moe_pattern": {"enabled": enabled}}) as llm:
            assert llm.report["match_moe_pattern"].matches == enabled
            assert_serves(llm, model, lengths=(1, 20))


def test_a_loop_with_another_formula_is_refused():
    model = build("dbrx", n_layers=1)
    model.transformer.blocks[0].ffn.experts.mlp.activation_fn = torch.nn.Tanh()
    with pytest.raises(UnsupportedModelError, match=r"ffn\.experts.*values of tensors"):
        Exporter(model)


def test_sorted_rows_that_meet_each_other_are_refused():
    model = build("jetmoe", **ONE)
    model.model.layers[0].mlp.activation = torch.nn.Softmax(0)
    with pytest.raises(UnsupportedModelError, match="cannot share a step"):
        Exporter(model)
