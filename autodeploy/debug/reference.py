"""The model as transformers runs it, and how far the engine may be from that."""

import copy
import gc
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule
from transformers import PreTrainedModel

from autodeploy.checkpoint.binding import random_recipes, stored_recipes
from autodeploy.checkpoint.recipes import Dequantized, Recipe, Transposed
from autodeploy.debug.builds import variant
from autodeploy.debug.requests import Request
from autodeploy.deploy import Build
from autodeploy.export.length_rope import has_dynamic_rope
from autodeploy.export.skeleton import auto_class, build_skeleton, cast_buffers
from autodeploy.export.stand_ins import plain_torch_functions
from autodeploy.graph.nodes import recipe

MARGIN = 1.5  # in 16 bits, over the error of plain torch
LOGPROBS, LOGITS = "largest logprob difference", "relative L2 error of the logits"
ROUNDING = "quantize_weights"  # it changes the model on purpose, so the reference follows it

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
    """Where it can, transformers reads the checkpoint itself, so our faults cannot hide."""
    checkpoint, device = build.checkpoint, build.target.device
    config = copy.deepcopy(checkpoint.config)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    options["trust_remote_code"] = build.pipeline.config.trust_remote_code
    if checkpoint.model is not None:
        model = copy.deepcopy(checkpoint.model)
        model.config._attn_implementation = model.config._experts_implementation = "eager"
        for weight in model.parameters():  # `to` would also round buffers such as RoPE's
            weight.data = weight.data.to(dtype)
        cast_buffers(model, dtype)
    elif borrowed_weights(build):
        with device:
            model = auto_class(config).from_config(config, **options)
    else:
        model = auto_class(config).from_pretrained(checkpoint.folder, config=config, **options)
    if borrowed_weights(build):
        state = model.state_dict()
        for name, weight in _recipes(build).items():
            state[name].copy_(weight.materialize(build.exported.tensors, device))
    return model.to(device).eval()


def borrowed_weights(build: Build) -> str | None:
    """What the weights are, if transformers has to take them from our recipes."""
    settings = build.pipeline.config
    if settings.skip_loading_weights:
        return "random"
    return "dequantized" if settings.quantization or build.checkpoint.scheme.method else None


def _recipes(build: Build) -> dict[str, Recipe]:
    """The model's state as the engine has it. Draws and rounding depend on the engine's dtype."""
    settings = build.pipeline.config
    skeleton = build_skeleton(build.checkpoint, build.dtype, settings.trust_remote_code)
    if settings.skip_loading_weights:
        recipes = random_recipes(skeleton)
    else:
        recipes, _ = stored_recipes(skeleton, build.checkpoint, build.exported.tensors)
    rounded, _ = build.rewrite(variant(build.pipeline, {}).only([ROUNDING]))
    pairs = zip(_weights_read(build.exported.graph), _weights_read(rounded), strict=True)
    swaps = {old: new for old, new in pairs if old != new}
    return {name: _exact(swaps.get(weight, weight)) for name, weight in recipes.items()}


def _weights_read(module: GraphModule) -> list[Recipe]:
    return [w for node in module.graph.nodes for w in map(recipe, node.all_input_nodes) if w]


def _exact(weight: Recipe) -> Recipe:
    """Codes times scales need more than 16 bits."""
    if isinstance(weight, Transposed):
        return Transposed.of(_exact(weight.source))
    parts = weight.quantized
    return Dequantized.of(weight.name, parts._replace(dtype=torch.float32)) if parts else weight


def reference_logits(model: PreTrainedModel, requests: list[Request]) -> Tensor:
    """Each request alone and with no cache. The rows are those of `Stepper.logits`."""
    rows = []
    for request in requests:
        ids = torch.tensor([request.ids], device=model.device)
        tail = [position - len(request.ids) for position in request.positions]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        with plain_torch_functions(model):
            if has_dynamic_rope(model.config.get_text_config()):
                model(input_ids=ids[:, :1])  # or it keeps the longest request's frequencies
            output = model(**inputs, use_cache=False, return_dict=True, logits_to_keep=-tail[0])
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
