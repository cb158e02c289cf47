"""Penalties, logit bias, `min_tokens` and grammars: changes to the logits before sampling.

Each follows from a sequence's tokens, so preemption and cancellation have nothing to restore.
"""

from array import array
from collections.abc import Callable

import numpy as np
from torch import Tensor

from autodeploy.custom_ops.penalise import History
from autodeploy.runtime.sequence import Work
from autodeploy.runtime.transfer import upload


def penalty_inputs(batch: list[Work], in_flight: Tensor) -> tuple[History, Tensor] | None:
    """The arguments of `penalise`, or None if no row is penalised."""
    if not any(work.samples and work.sequence.sampling.penalises for work in batch):
        return None
    tokens, spans, penalties = array("q"), [], []
    for sequence, _, end, samples, _ in batch:
        sampling, start = sequence.sampling, len(tokens)
        if samples and sampling.penalises:
            tokens += sequence.tokens
            if end > len(sequence.tokens):
                tokens.append(~sequence.in_flight_row)
        spans.append((start, min(start + sequence.prompt_length, len(tokens)), len(tokens)))
        penalties.append(
            (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        )
    device, longest = in_flight.device, max(end - start for start, _, end in spans)
    history = History(
        upload(np.array(tokens), device), in_flight, upload(np.array(spans), device), longest
    )
    return history, upload(np.array(penalties, np.float32), device)


def add_biases(logits: Tensor, batch: list[Work]) -> Tensor:
    """A float32 copy with each row's biases and early stops banned, or `logits` if none has any."""
    vocab, biases = logits.shape[1], {}
    for row, work in enumerate(batch):
        sampling = work.sequence.sampling
        for token, bias in sampling.logit_bias.items():
            biases[row * vocab + token] = bias
        if 0 <= work.end - work.sequence.prompt_length < sampling.min_tokens:
            biases |= {row * vocab + token: -np.inf for token in sampling.stop_ids}
    if not biases:
        return logits
    places = upload(np.array(list(biases)), logits.device)
    amounts = upload(np.array(list(biases.values()), np.float32), logits.device)
    return logits.float().flatten().index_add(0, places, amounts).view(logits.shape)


def apply_grammars(logits: Tensor, batch: list[Work], in_flight: Callable[[int], int]) -> Tensor:
    """A copy in which rows with a grammar keep only what it allows, or `logits` if none has one.

    `in_flight` waits for a row's token of the last step. This step's layers are already launched.
    """
    rows, masks = [], bytearray()
    for row, work in enumerate(batch):
        sequence = work.sequence
        if sequence.grammar is not None and work.samples:
            newest = [in_flight(sequence.in_flight_row)] if sequence.in_flight else []
            rows.append(row)
            masks += sequence.grammar.allowed(sequence.tokens, newest)
    if not rows:
        return logits
    device = logits.device
    packed = upload(np.frombuffer(masks, np.uint8).reshape(len(rows), -1, 1), device)
    bits = packed & upload(1 << np.arange(8, dtype=np.uint8), device)
    banned, places = bits.flatten(1)[:, : logits.shape[1]] == 0, upload(np.array(rows), device)
    return logits.index_copy(0, places, logits[places].masked_fill_(banned, -np.inf))
