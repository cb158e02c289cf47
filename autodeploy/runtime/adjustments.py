"""Logit bias, penalties and `min_tokens`: sparse changes to the logits before sampling.

They keep no state between steps, so preemption and cancellation have nothing to restore.
"""

import numpy as np
import torch
from torch import Tensor

from autodeploy.runtime.sequence import Work
from autodeploy.runtime.transfer import upload


def adjust(logits: Tensor, batch: list[Work], last_samples: Tensor) -> Tensor:
    """A float32 copy with each row's adjustments, or `logits` itself if there are none."""
    vocab, biases, penalised = logits.shape[1], {}, {}
    for row, work in enumerate(batch):
        sampling = work.sequence.sampling
        if sampling.penalises and work.samples:
            penalised[row] = work
        for token, bias in sampling.logit_bias.items():
            biases[row * vocab + token] = bias
        if work.end - work.sequence.prompt_length < sampling.min_tokens:
            biases |= {row * vocab + token: -np.inf for token in sampling.stop_ids}
    if not biases and not penalised:
        return logits

    logits = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if penalised:
        _penalise(logits, penalised, last_samples)
    if biases:
        places = upload(np.array(list(biases)), logits.device)
        logits.view(-1)[places] += upload(np.array([*biases.values()], np.float32), logits.device)
    return logits


def _penalise(logits: Tensor, penalised: dict[int, Work], last_samples: Tensor) -> None:
    """Repetition counts the prompt and the output; presence and frequency only the output."""
    device, flat = logits.device, logits.view(-1)
    sequences = [work.sequence for work in penalised.values()]
    pieces = []
    for work in penalised.values():
        pieces.append(work.sequence.tokens.tobytes())
        if work.end > len(work.sequence.tokens):  # in flight: note its row, as a negative number
            pieces.append(np.int64(~work.sequence.in_flight_row).tobytes())
    tokens = upload(np.frombuffer(bytearray(b"".join(pieces)), np.int64), device)
    tokens = torch.where(tokens < 0, last_samples[(~tokens).clamp(min=0), 0], tokens)

    lengths = np.array([work.end for work in penalised.values()])
    output_starts = lengths.cumsum() - lengths + [s.prompt_length for s in sequences]
    integers = upload(np.stack((list(penalised), lengths, output_starts)), device)
    owners = torch.repeat_interleave(integers[1], output_size=len(tokens))
    places = integers[0, owners] * logits.shape[1] + tokens
    is_output = torch.arange(len(tokens), device=device) >= integers[2, owners]
    settings = [
        (s.sampling.repetition_penalty, s.sampling.presence_penalty, s.sampling.frequency_penalty)
        for s in sequences
    ]
    repetition, presence, frequency = upload(np.array(settings, np.float32), device)[owners].T

    counts = torch.zeros_like(flat).index_add_(0, places, is_output.float())[places]
    seen = flat[places]
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    flat[places] = seen - frequency * counts - presence * (counts > 0)  # repeats write one value
