"""Choosing tokens on the device, and starting their copy to the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from autodeploy.custom_ops.penalise import penalise
from autodeploy.custom_ops.pick_tokens import Draw, pick_tokens
from autodeploy.custom_ops.registry import Target, fastest
from autodeploy.custom_ops.score_tokens import ROW_BLOCK, score_tokens
from autodeploy.runtime.adjustments import add_biases, apply_grammars, penalty_inputs
from autodeploy.runtime.sequence import Work
from autodeploy.runtime.transfer import download, upload

SEED_STRIDE = 0x9E3779B97F4A7C15  # odd, so that a sequence's positions all get different seeds


def sampler_bytes(max_batch_size: int, vocab_size: int) -> int:
    """Three float32 copies of the logits, and what scoring a block of rows takes."""
    return vocab_size * (12 * max_batch_size + 16 * ROW_BLOCK)


class Scores(NamedTuple):
    """Logprobs of the raw distribution for some rows. Column 0 is the row's own token."""

    tokens: np.ndarray  # [rows, 1 + k]
    logprobs: np.ndarray  # [rows, 1 + k]
    ranks: np.ndarray  # [rows] of the row's own token


class Samples(NamedTuple):
    """A step's results on their way to the host. `wait` before reading them."""

    picks: Tensor  # [sequences, 2] as `pick_tokens` writes them
    scores: Scores | None  # for every sequence, if any wants logprobs
    prompt_scores: Scores | None  # for the scored positions, in batch order
    ready: torch.cuda.Event | None

    def wait(self) -> None:
        if self.ready is not None:
            self.ready.synchronize()


class Sampler:
    def __init__(self, out: Tensor, logits_dtype: torch.dtype) -> None:
        """`out` [max_batch_size, 2] keeps each step's picks on the device for the next."""
        self._out, self._device = out, out.device
        example = Target.of(out.device), {"logits": torch.empty(0, dtype=logits_dtype)}
        self._penalise = fastest(penalise, *example)
        self._pick_tokens = fastest(pick_tokens, *example)
        self._score_tokens = fastest(score_tokens, *example)

    def sample(self, logits: Tensor, batch: list[Work], in_flight: Callable[[int], int]) -> Samples:
        """Pick a token for every sequence. Those in mid-prompt simply ignore theirs."""
        count = len(batch)
        raw, picks = logits[:count], self._out[:count]
        penalties = penalty_inputs(batch, self._out[:, 0])
        adjusted = add_biases(self._penalise(raw, *penalties) if penalties else raw, batch)
        adjusted = apply_grammars(adjusted, batch, in_flight)
        self._pick_tokens(adjusted, self._draw(batch), picks)

        scores = prompt_scores = None
        wanted = [w.sequence.sampling.logprobs for w in batch if w.samples]
        if sizes := [size for size in wanted if size is not None]:
            scores = self._score(raw, picks[:, 0], max(sizes))
        if scored := [work for work in batch if work.scored]:
            following = [w.sequence.tokens[w.scored.start + 1 : w.scored.stop + 1] for w in scored]
            size = max(work.sequence.sampling.prompt_logprobs or 0 for work in scored)
            tokens = upload(np.concatenate(following), self._device)
            prompt_scores = self._score(logits[count:], tokens, size)
        picks = download(picks)
        ready = torch.cuda.current_stream().record_event() if logits.is_cuda else None
        return Samples(picks, scores, prompt_scores, ready)

    def _draw(self, batch: list[Work]) -> Draw | None:
        settings = [work.sequence.sampling for work in batch]
        if not any(sampling.temperature for sampling in settings):
            return None
        seeds = [
            (s.seed + w.end * SEED_STRIDE) % 2**63 for s, w in zip(settings, batch, strict=True)
        ]
        filters = np.array(
            [(s.temperature, s.top_k, s.top_p, s.min_p) for s in settings], np.float32
        )
        return Draw(upload(filters, self._device), upload(np.array(seeds), self._device))

    def _score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        scores = self._score_tokens(logits, tokens, min(count, logits.shape[1]))
        return Scores(*(download(field).numpy() for field in scores))
