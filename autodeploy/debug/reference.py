"""The model as transformers runs it, and how far the engine may be from that."""

import copy
import gc
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from autodeploy.checkpoint.binding import random_recipes
from autodeploy.debug.requests import Request
from autodeploy.deploy import Build
from autodeploy.export.skeleton import build_skeleton

MARGIN = 1.5  # in 16 bits, over the error of plain torch
LOGPROBS, LOGITS = "largest logprob difference", "relative L2 error of the logits"

Phases = Mapping[str, list[Request]]


@dataclass
class Check:
    name: str
    measure: str
    error: float
    allowed: float
    passed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.passed = self.error <= self.allowed  # never for NaN


def load_reference(build: Build, dtype: torch.dtype) -> PreTrainedModel:
    """Transformers reads a checkpoint itself, so a fault in our loading cannot hide."""
    checkpoint, settings, device = build.checkpoint, build.pipeline.config, build.target.device
    config, trust = copy.deepcopy(checkpoint.config), settings.trust_remote_code
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if checkpoint.model is not None:
        model = copy.deepcopy(checkpoint.model)
        model.config._attn_implementation = model.config._experts_implementation = "eager"
        for weight in model.parameters():  # `to` would also round buffers such as RoPE's
            weight.data = weight.data.to(dtype)
    elif settings.skip_loading_weights:
        with device:
            model = AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=trust, **plain
            )
    else:
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, config=config, dtype=dtype, trust_remote_code=trust, **plain
        )
    if settings.skip_loading_weights:  # the draws depend on the engine's dtype and device
        recipes = random_recipes(build_skeleton(checkpoint, build.dtype, trust))
        for name, weight in model.state_dict().items():
            weight.copy_(recipes[name].materialize({}, device))
    return model.to(device).eval()


def reference_logits(model: PreTrainedModel, requests: list[Request]) -> Tensor:
    """Each request alone and with no cache. The rows are those of `Stepper.logits`."""
    rows = []
    for request in requests:
        ids = torch.tensor([request.ids], device=model.device)
        tail = [position - len(request.ids) for position in request.positions]
        output = model(input_ids=ids, use_cache=False, return_dict=True, logits_to_keep=-tail[0])
        rows.append(output.logits[0, tail].float().cpu())
    return torch.cat(rows)


def relative_error(found: Tensor, expected: Tensor) -> float:
    difference = (found.double() - expected.double()).norm()
    return (difference / expected.double().norm().clamp(min=1e-30)).item()


class Yardstick:
    """Transformers' logits for each phase. It holds one model at a time, and keeps none."""

    def __init__(self, build: Build, phases: Phases, tolerance: float) -> None:
        def logits(dtype: torch.dtype) -> dict[str, Tensor]:
            gc.collect()  # whatever held the model before
            model = load_reference(build, dtype)
            return {phase: reference_logits(model, requests) for phase, requests in phases.items()}

        self._exact, self._tolerance = logits(torch.float32), tolerance
        self._rounded = None if build.dtype == torch.float32 else logits(build.dtype)

    def check(self, phase: str, logits: Tensor) -> Check:
        exact = self._exact[phase]
        if self._rounded is None:
            difference = logits.log_softmax(-1) - exact.log_softmax(-1)
            return Check(phase, LOGPROBS, difference.abs().max().item(), self._tolerance)
        own = relative_error(self._rounded[phase], exact)
        return Check(phase, LOGITS, relative_error(logits, exact), MARGIN * own)
