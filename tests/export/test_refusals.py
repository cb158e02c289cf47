"""Models whose requests cannot share a step are refused, with the place and the cause."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers.masking_utils import create_causal_mask

from autodeploy import UnsupportedModelError
from tests.models import Exporter, assert_serves, tiny_model
from tests.tiny import build


class Extra(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def model_with(function):
    model = tiny_model(num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = Extra(function)
    return model


MIXING = [
    (lambda x: x.cumsum(1), "works along the tokens"),
    (lambda x: x.softmax(-2), "works along the tokens"),
    (lambda x: x.flip(1), "works along the tokens"),
    (lambda x: x.roll(1), "works along the tokens"),
    (lambda x: x - x.mean(1, keepdim=True), "reduces over tokens"),
    (lambda x: x / x.abs().max(), "reduces over tokens"),
    (lambda x: x + x[:, :1], "reduces over tokens"),
    (lambda x: F.pad(x, (0, 0, 1, -1)), "works along the tokens"),
    (lambda x: F.pad(x, (0, 0, 1, 0))[:, :-1], "not a multiple of the number of tokens"),
    (lambda x: (x @ x.mT).tril() @ x, "relates every token to every other"),
    (lambda x: torch.einsum("btd,bsd,bse->bte", x, x, x.sin()), "combines tokens"),
    (lambda x: torch.einsum("btd,bsd->btd", x, x), "combines tokens"),
    (lambda x: F.embedding(x[..., 0].long() * 0, x[0]), "reduces over tokens|combines tokens"),
    (lambda x: x / x.shape[1], "uses the number of tokens as a value"),
    (lambda x: x + x.new_full(x.shape, x.shape[1]), "uses the number of tokens as a value"),
    (
        lambda x: torch.stack((x, x)).view(-1, 96).view(-1, 192)[:, :96],
        "folds tokens into another axis",
    ),
    (lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT, "not known to treat each token alone"),
    (lambda x: x + torch.rand_like(x), "random numbers"),
    (lambda x: x if x.shape[1] < 100 else -x, "branches on the number of tokens"),
    (lambda x: x if x.shape[1] != 100 else -x, "branches on the number of tokens"),
    (lambda x: x * torch.full((1, x.shape[1], 1), 2.0).cumsum(1), "works along the tokens"),
    (lambda x: torch.eye(256)[None].gather(2, x.long() * 0), "works along the tokens"),
    (lambda x: x if x.sum() > 0 else -x, "depend on the values of tensors"),
]


@pytest.mark.parametrize(("function", "cause"), MIXING)
def test_ops_that_mix_tokens_are_refused(function, cause):
    with pytest.raises(UnsupportedModelError, match=cause) as refusal:
        Exporter(model_with(function))
    lines = function.__code__.co_firstlineno, inspect.getsourcelines(Extra.forward)[1] + 1
    assert "model.layers.0.mlp.act_fn" in str(refusal.value)
    assert any(f"{__file__}:{line})" in str(refusal.value) for line in lines)


def test_a_model_with_its_own_loop_over_tokens_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"0\.attention \(.*rwkv\.py:\d+\): .*loops"):
        Exporter(build("rwkv", num_hidden_layers=2))


def in_place_through_a_view(x):
    y = x.clone()
    y[..., :8] *= 2
    return y + x


def zero_two_slices(x):
    y = x.cos()
    y[..., :8] = 0
    y[..., 20:30].zero_()
    return y


def write_through_an_einsum(x):
    y = x.sin()
    torch.einsum("btd->btd", y).mul_(2)
    z = x.cos()
    older = torch.einsum("btd->btd", z)
    z.add_(1)
    return y + older


def write_into_one_entry(x):
    both = torch.stack((x.sin(), x.cos()))
    first = both[0]
    first[..., 1::3] = both[1, ..., 1::3]
    return first + both[1]


def fill_by_slices(x):
    y = x.new_empty(x.shape)
    y[..., :40].copy_(x[..., 56:])
    y[..., 40:].copy_(x[..., :56].cos())
    return y


def write_seen_through_an_older_view(x):
    y = x.sin()
    older = y.view(x.shape[0], -1, 96)
    y[..., :40].copy_(x[..., 56:])
    return older


def in_place_on_a_shared_tensor(x):
    before = x.sin()
    x.view(1, -1, 96).mul_(2)
    return before + x.sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.arange(x.shape[1])[:, None].cos(),
        lambda x: x * torch.arange(2, x.shape[1] + 2, dtype=torch.float32)[:, None].cos(),
        lambda x: x * torch.ones(1, x.shape[1]).cumsum(1)[..., None].cos(),
        lambda x: x * torch.arange(256.0).cos()[: x.shape[1], None],
        lambda x: x.cumsum(-1).softmax(-1) + x.new_ones(x.shape),
        lambda x: (x * 2).relu_(),
        lambda x: torch.einsum("btd,bte->btd", x, x.sin()) / 10,
        lambda x: (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32),
        fill_by_slices,
        zero_two_slices,
        write_into_one_entry,
        write_through_an_einsum,
        write_seen_through_an_older_view,
        lambda x: x.view(-1, 8).softmax(-1).view(x.shape) * torch.tensor(3.0),
        in_place_through_a_view,
        in_place_on_a_shared_tensor,
    ],
)
def test_ops_that_treat_each_token_alone_are_served(function):
    model = model_with(function)
    with Exporter(model).deploy() as llm:
        assert_serves(llm, model)


def replace_mask(model, make):
    def hook(module, args, kwargs):
        return args, kwargs | {"attention_mask": make(kwargs["hidden_states"], module.config)}

    model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def masked_by(rule):
    def make(x, config):
        return create_causal_mask(config, x, None, None, and_mask_function=rule)

    return replace_mask(tiny_model(num_hidden_layers=1), make)


def test_a_window_given_only_through_the_mask_is_kept():
    model = masked_by(lambda batch, head, query, key: query - key < 5)
    with Exporter(model).deploy() as llm:
        assert llm.graph.meta["attention_sites"][0].options.window == 5
        assert_serves(llm, model)


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (lambda: masked_by(lambda b, h, q, k: (q - k < 100) | (k < 4)), "mask is not causal"),
        (lambda: tiny_model(is_causal=False), "mask is not causal"),
        (lambda: replace_mask(tiny_model(), lambda x, _: x[:, None, :, :1]), "mask itself"),
    ],
)
def test_attention_that_paging_cannot_express_is_refused(make_model, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        Exporter(make_model())


def test_an_unknown_attention_argument_is_refused():
    model = tiny_model()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_bias": torch.ones(1)}), with_kwargs=True
    )
    with pytest.raises(UnsupportedModelError, match=r"layers\.1\.self_attn.*`position_bias`"):
        Exporter(model)
