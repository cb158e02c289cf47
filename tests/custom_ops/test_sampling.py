import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from autodeploy.custom_ops.penalise import History, penalise
from autodeploy.custom_ops.pick_tokens import Draw, pick_tokens, smallest_kept
from autodeploy.custom_ops.score_tokens import score_tokens

pytest.importorskip("triton")
import triton
import triton.language as tl

from autodeploy.custom_ops.kernels import lanes, penalties, sampling, scores
from autodeploy.custom_ops.kernels.top_k import kth_largest


def draw_with(filters, seeds):
    seeds = torch.as_tensor(seeds)
    return Draw(torch.tensor(filters, dtype=torch.float32).expand(len(seeds), 4).clone(), seeds)


@pytest.fixture(params=["reference", "triton"])
def pick(request, kernel_device):
    function = pick_tokens if request.param == "reference" else sampling.pick_tokens

    def run(logits, draw=None):
        out = torch.full((len(logits), 2), -1, device=kernel_device)
        draw = draw and Draw(*(x.to(kernel_device) for x in draw))
        function(logits.to(kernel_device), draw, out)
        return out.cpu().T

    run.is_kernel = request.param == "triton"
    return run


@pytest.mark.parametrize("draw", [None, draw_with((0.01, 9, 0.5, 0), range(5))])
def test_rows_that_are_not_finite_are_flagged(pick, draw):
    logits = torch.randn(5, 5000)
    logits[0, 2100] = 9
    logits[1, :4999] = -torch.inf
    logits[2, 3000], logits[3, 7], logits[4] = torch.nan, torch.inf, -torch.inf
    tokens, finite = pick(logits, draw)
    assert tokens[:2].tolist() == [2100, 4999]
    assert finite.tolist() == [1, 1, 0, 0, 0]
    assert ((tokens >= 0) & (tokens < 5000)).all()  # the next step is launched with them


def test_greedy_takes_the_first_largest_even_beside_a_row_that_draws(pick):
    logits = torch.randn(2, 5000)
    logits[:, [2100, 4999]] = 9
    draw = draw_with([(0, 0, 1, 0), (99, 0, 1, 0)], [1, 2])
    assert pick(logits)[0].tolist() == [2100, 2100]
    assert (pick(logits, draw)[0] == 2100).tolist() == [True, False]


@pytest.mark.parametrize(
    ("filters", "kept"),
    [((2, 0, 0.6, 0), 4), ((2, 5, 0.5, 0), 2), ((2, 0, 1, 0.3), 5)],
)
def test_draws_follow_the_softmax_of_what_is_kept(pick, kernel_device, monkeypatch, filters, kept):
    ordered, places = torch.tensor([2, 1.5, 1, 1, 0, -1, -2]), torch.tensor([5, 1, 6, 3, 0, 2, 4])
    logits = ordered[places.argsort()]
    rows = 100_000 if kernel_device.type == "cuda" and pick.is_kernel else 64
    if kernel_device.type == "cpu":
        monkeypatch.setattr(lanes, "LANES", 4)
    tokens, _ = pick(logits.expand(rows, -1), draw_with(filters, torch.arange(rows) * 2**40))
    shares = tokens.bincount(minlength=7)[places] / rows
    expected = (ordered[:kept] / 2).softmax(0)
    deviation = (expected * (1 - expected) / rows).sqrt()
    assert ((shares[:kept] - expected).abs() < 3.5 * deviation).all()
    assert not shares[kept:].any()


def test_a_row_depends_only_on_its_own_seed(pick):
    logits = torch.randn(1, 20_000).expand(3, -1)
    tokens, _ = pick(logits, draw_with((1, 0, 0.9, 0), [5, 6, 5]))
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


def test_the_filters_keep_what_transformers_keeps():
    logits = torch.randn(len(FILTERS), 5000) * 3
    logits[:, 17] = -torch.inf
    for row, filters in zip(logits, FILTERS, strict=True):
        temperature, top_k, top_p, min_p = filters
        warped = TopKLogitsWarper(top_k or len(row))(None, row[None] / temperature)
        warped = TopPLogitsWarper(top_p)(None, warped) if top_p < 1 else warped
        warped = MinPLogitsWarper(min_p)(None, warped)
        kept = (row >= smallest_kept(row, *filters)) & row.isfinite()
        assert torch.equal(kept, warped[0].isfinite())


def test_the_kernel_draws_only_what_the_filters_keep(kernel_device, half):
    filters = [*FILTERS, (1e-38, 0, 0.5, 0.5), (1e6, 3, 1e-50, 0)]
    logits = (torch.randn(len(filters), 20_000) * 2 - 30).to(kernel_device, half)
    out = torch.empty(len(filters), 2, dtype=torch.int64, device=kernel_device)
    draw = Draw(*(x.to(kernel_device) for x in draw_with(filters, range(len(filters)))))
    sampling.pick_tokens(logits, draw, out)
    for row, token, settings in zip(logits.float(), out[:, 0], filters, strict=True):
        assert row[token] >= smallest_kept(row, *settings)


@triton.jit
def kth_kernel(row, ks, out, VOCAB: tl.constexpr, LANES: tl.constexpr):
    index = tl.program_id(0)
    tl.store(out + index, kth_largest(row, tl.load(ks + index), VOCAB, LANES))


@pytest.mark.parametrize("kind", ["distinct", "tied", "in_one_lane", "mostly_banned"])
def test_bisection_finds_the_kth_largest(kernel_device, kind):
    row = torch.randn(2000, device=kernel_device) * 3
    if kind == "tied":
        row = row.round()
    elif kind == "in_one_lane":
        row[3::256] += 1e30 * torch.rand(8, device=kernel_device)
    elif kind == "mostly_banned":
        row[30:] = -torch.inf
    ks = torch.tensor([1, 5, 30, 31, 300, 1999], device=kernel_device)
    found = row.new_empty(len(ks))
    kth_kernel[(len(ks),)](row, ks, found, len(row), 256)
    assert torch.equal(found, row.sort(descending=True).values[ks - 1])


@pytest.mark.parametrize(("vocab", "count"), [(20_000, 0), (20_000, 5), (9, 9)])
def test_the_score_kernel_matches_the_reference(kernel_device, half, vocab, count):
    logits = (torch.randn(4, vocab) * 3).to(kernel_device, half)
    logits[0, 1::4096] = 20  # they tie, and share a lane
    logits[1, 3:], logits[2] = -torch.inf, logits[2] - 50
    logits[3, 5] = torch.nan
    own = torch.tensor([[1, 0], [8, 0], [2, 0], [0, 0]], device=kernel_device)[:, 0]
    ids, logprobs, ranks = scores.score_tokens(logits, own, count)
    _, expected, expected_ranks = score_tokens(logits, own, count)
    torch.testing.assert_close(logprobs, expected, equal_nan=True)
    assert torch.equal(ranks, expected_ranks) and torch.equal(ids[:, 0], own)
    assert torch.equal(ids[:, 1:], logits.argsort(descending=True, stable=True)[:, :count])
