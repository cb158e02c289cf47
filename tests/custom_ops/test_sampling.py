import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from autodeploy.custom_ops.penalise import History, penalise
from autodeploy.custom_ops.pick_tokens import Draw, pick_tokens
from autodeploy.custom_ops.token_floors import token_floors

pytest.importorskip("triton")
from autodeploy.custom_ops.kernels import floors as counting
from autodeploy.custom_ops.kernels import penalties, sampling


@pytest.fixture(params=["reference", "triton"])
def pick(request, kernel_device):
    function = pick_tokens if request.param == "reference" else sampling.pick_tokens

    def run(logits, draw=None):
        out = torch.full((len(logits), 2), -1, device=kernel_device)
        draw = draw and Draw(*(x.to(kernel_device) for x in draw))
        function(logits.to(kernel_device), draw, out)
        return out.cpu().T

    return run


def test_greedy_takes_the_first_largest_and_flags_rows_that_are_not_finite(pick):
    logits = torch.randn(5, 5000)
    logits[0, [2100, 4999]] = 9
    logits[1, :4999] = -torch.inf
    logits[2, 3000], logits[3, 7], logits[4] = torch.nan, torch.inf, -torch.inf
    tokens, finite = pick(logits)
    assert tokens[:2].tolist() == [2100, 4999]
    assert finite.tolist() == [1, 1, 0, 0, 0]
    assert ((tokens >= 0) & (tokens < 5000)).all()  # the next step is launched with them


def test_draws_follow_the_softmax_above_the_floor(pick):
    rows, logits = 600, torch.tensor([2.0, 1.0, 0.0, -0.5])
    draw = Draw(torch.full((rows,), 2.0), torch.zeros(rows), torch.arange(rows) * 2**40)
    tokens, _ = pick(logits.expand(rows, 4), draw)
    expected = torch.cat(((logits[:3] / 2).softmax(0), torch.zeros(1)))
    shares = tokens.bincount(minlength=4) / rows
    assert (shares - expected).abs().max() < 0.06  # three standard deviations
    assert shares[3] == 0


def test_a_row_depends_only_on_its_own_seed(pick):
    logits, ones = torch.randn(1, 3000).expand(3, -1), torch.ones(3)
    tokens, _ = pick(logits, Draw(ones, -99 * ones, torch.tensor([5, 6, 5])))
    assert tokens[0] == tokens[2] != tokens[1]


def test_the_penalty_kernel_matches_the_reference(kernel_device, half):
    logits = torch.randn(3, 2100, device=kernel_device).to(half)
    tokens = torch.randint(0, 2100, (1600,), device=kernel_device)
    tokens[1499], tokens[1599] = ~2, ~0
    in_flight = torch.tensor([[7, 1], [8, 1], [2099, 1]], device=kernel_device)[:, 0]
    spans = torch.tensor([[0, 300, 1500], [1500] * 3, [1500, 1599, 1600]], device=kernel_device)
    settings = torch.tensor([[1.3, 0.5, 0.25], [2, 2, 2], [0.8, -1, 0]], device=kernel_device)
    arguments = logits, History(tokens, in_flight, spans, 1500), settings
    found = penalties.penalise(*arguments)
    torch.testing.assert_close(found, penalise(*arguments))
    assert torch.equal(found[1], logits[1].float()) and found[2, 7] != logits[2, 7]


FILTERS = [
    (1.0, 0, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (0.7, 0, 0.9, 0.0),
    (1.5, 50, 0.5, 0.0),
    (1.0, 0, 1.0, 0.05),
    (0.8, 100, 0.95, 0.02),
    (1.0, 0, 1e-6, 0.0),
    (1.0, 0, 1.0, 1.0),
]


def test_floors_keep_what_transformers_keeps():
    logits = torch.randn(len(FILTERS), 5000) * 3
    logits[:, 17] = -torch.inf
    floors = token_floors(logits, torch.tensor(FILTERS))
    for row, floor, (temperature, top_k, top_p, min_p) in zip(logits, floors, FILTERS, strict=True):
        scores = TopKLogitsWarper(top_k or len(row))(None, row[None] / temperature)
        scores = TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
        scores = MinPLogitsWarper(min_p)(None, scores)
        assert torch.equal((row >= floor) & row.isfinite(), scores[0].isfinite())


@pytest.mark.parametrize("shift", [0, -30])
def test_counting_keeps_what_sorting_keeps(kernel_device, half, shift):
    filters = torch.tensor([*FILTERS, (0.0, 0, 1.0, 0.0)], device=kernel_device)
    logits = (torch.randn(len(filters), 5000, device=kernel_device) * 3 + shift).to(half)
    logits[:, 17] = -torch.inf
    found, expected = (
        (logits >= function(logits, filters)[:, None]) & logits.isfinite()
        for function in (counting.token_floors, token_floors)
    )
    assert torch.equal(found, expected)
