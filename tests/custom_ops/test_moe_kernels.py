"""Triton's MoE kernels against the reference, on the same inputs and the same choices."""

import pytest
import torch
from torch.fx.node import map_aggregate

from autodeploy import custom_ops as ops
from autodeploy.custom_ops.routing import choose_experts
from tests.models import relative_error

pytest.importorskip("triton")
from autodeploy.custom_ops.kernels import moe, routing

HIDDEN, WIDTH = 80, 48
KINDS = {
    "swiglu": ("silu", True),
    "ungated": ("relu2", False),
    "clamped": ("silu", True, 0.8, 1.702),
}


def make_experts(kind, count, device, dtype, hidden=HIDDEN, width=WIDTH):
    def draw(*shape):
        return (torch.randn(count, *shape, device=device) * shape[-1] ** -0.5).to(dtype)

    rows = width * (2 if KINDS[kind][1] else 1)
    biases = (draw(rows) * 4, draw(hidden) * 4) if kind != "swiglu" else (None, None)
    return ops.Experts(draw(rows, hidden), draw(hidden, width), *biases, *KINDS[kind])


def check(x, *args, **kwargs):
    def widen(item):
        if isinstance(item, torch.dtype):
            return torch.float32
        return item.float() if torch.is_tensor(item) and item.is_floating_point() else item

    wide_args, wide_kwargs = map_aggregate(((x, *args), kwargs), widen)
    found, expected = moe.moe(x, *args, **kwargs), ops.moe(*wide_args, **wide_kwargs)
    if "addend" in kwargs:
        torch.testing.assert_close(found[1], expected[1])
        found, expected = found[0], expected[0]
    assert (found.shape, found.dtype) == (x.shape, x.dtype)
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[x.dtype]
    assert relative_error(found, expected) < tolerance


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "count"), [(1, 5), (2, 48), (9, 6), (50, 5), (170, 4)])
def test_experts(kernel_device, half, kind, tokens, count):
    x, residual = torch.randn(2, 1, tokens, HIDDEN, device=kernel_device).to(half)
    merits = torch.rand(tokens, count, device=kernel_device)
    merits[:, 1] = 0  # an expert that nobody takes
    weights, ids = merits.topk(3)
    experts = make_experts(kind, count, kernel_device, half)
    check(x, experts, ids, weights.to(half), residual=residual if kind == "swiglu" else None)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 16, 300, 2000])
@pytest.mark.parametrize(("count", "top_k", "width"), [(128, 8, 768), (65, 5, 1536)])
def test_experts_at_full_size(tokens, count, top_k, width):
    x = torch.randn(1, tokens, 2048, device="cuda").bfloat16()
    weights, ids = torch.rand(tokens, count, device="cuda").topk(top_k)
    check(x, make_experts("swiglu", count, "cuda", torch.bfloat16, 2048, width), ids, weights)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 128, 192])
def test_overlapping_products_give_the_bits_of_products_in_order(tokens):
    experts = make_experts("swiglu", 64, "cuda", torch.bfloat16, 2048, 1536)
    for _ in range(20):
        x = torch.randn(1, tokens, 2048, device="cuda").bfloat16()
        weights, ids = torch.rand(tokens, 64, device="cuda").topk(4)
        torch.cuda._sleep(2_000_000)  # so that all the kernels are queued when the first starts
        overlapped = moe.moe(x, experts, ids, weights, pdl=True)
        assert torch.equal(overlapped, moe.moe(x, experts, ids, weights, pdl=False))


@pytest.mark.parametrize("tokens", [1, 7])
def test_norm_router_shared_expert_and_residual_in_float32(kernel_device, tokens):
    def draw(*shape):
        return torch.randn(shape, device=kernel_device)

    router = ops.Router(draw(6, HIDDEN) / 9, draw(6), draw(6) / 4, 2, True, 0.0, 1.8, shared=1)
    norm = ops.Norm(draw(HIDDEN), 0.1, 0.0, torch.float32, torch.float32)
    experts = make_experts("swiglu", 7, kernel_device, torch.float32)
    check(
        draw(1, tokens, HIDDEN),
        experts,
        router=router,
        addend=draw(1, tokens, HIDDEN),
        norm=norm,
        residual=draw(1, tokens, HIDDEN),
    )


def test_saturated_scores_are_ranked_by_their_logits(kernel_device):
    logits = torch.arange(20.0, 28.0, device=kernel_device)[None]
    router = ops.Router(None, None, None, 2, True, None, 1.0)
    for ids, _ in (
        choose_experts(logits, router),
        routing.choose_experts(logits, router, False),
    ):
        assert ids.tolist() == [[7, 6]]


ROUTERS = {
    "softmax": (False, None, 1.0),
    "renormalised": (False, 0.0, 1.0),
    "sigmoid": (True, 1e-2, 2.5),
    "groups_by_best": (False, None, 16.0, 5, 2, 1, 0.0),
    "groups_by_best_two": (True, 1e-20, 2.5, 5, 3, 2),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_routers(kernel_device, name):
    logits = torch.randn(12, 30, device=kernel_device)
    correction = torch.randn(30, device=kernel_device) - 1 if ROUTERS[name][0] else None
    router = ops.Router(None, None, correction, 4, *ROUTERS[name])
    found = routing.choose_experts(logits, router, False)
    for got, wanted in zip(found, choose_experts(logits, router), strict=True):
        torch.testing.assert_close(got.to(wanted.dtype), wanted)

    logits[0], logits[1, :28], logits[2] = torch.nan, torch.inf, -torch.inf
    ids, _ = routing.choose_experts(logits, router, False)
    assert all(len(set(row)) == 4 and set(row) <= set(range(30)) for row in ids.tolist())
