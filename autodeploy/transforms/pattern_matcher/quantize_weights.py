from collections.abc import Iterable

import torch
from torch.fx import Node

from autodeploy.checkpoint.module_names import ModuleNames
from autodeploy.checkpoint.quantization.rounded import rounded
from autodeploy.checkpoint.quantization.scheme import Declared, Scheme
from autodeploy.checkpoint.recipes import Constant, Recipe, Transposed
from autodeploy.custom_ops import expert_linear
from autodeploy.errors import ConfigError
from autodeploy.formats import FP8, NVFP4
from autodeploy.graph.nodes import arguments, origin, recipe, value
from autodeploy.graph.tidy import ancestors
from autodeploy.transforms import Job, PassOptions, Stage, register_pass

aten = torch.ops.aten

FORMATS = {"fp8": FP8, "nvfp4": NVFP4}
PRODUCTS = (aten.linear.default, aten.addmm.default, expert_linear)


class Options(PassOptions):
    ignore: tuple[
        str, ...
    ] = ()  # modules that stay as they are: names, globs, or `re:` and a regex


@register_pass(Stage.PATTERN_MATCHER, Options, required=True)
def quantize_weights(job: Job) -> None:
    """Round weights to the format that `quantization` names, while they load.

    linear(x, weight)  ->  linear(x, rounded(weight))

    The output head, routers and gates stay as they are. Random weights are rounded to the formats
    that the checkpoint's config declares.
    """
    products = [node for target in PRODUCTS for node in job.calls_of(target)]
    weights = {node: _matrix(node) for node in products}
    if (scheme := _scheme(job, weights.values())) is None:
        return
    choices = (arguments(site)["ids"] for site in job.calls_of(expert_linear))
    heads_and_routers = {  # the nearest products behind the logits, or behind a choice of experts
        node
        for end in (job.module.graph.output_node(), *choices)
        for node in ancestors(end, stop=weights.__contains__)
    }
    ignored = ModuleNames(job.options.ignore)
    for product, weight in weights.items():
        module = origin(product).module
        declared = (
            None if module in scheme.ignored or module in ignored else scheme.declared(module)
        )
        is_kept = product in heads_and_routers or value(product).shape[-1] == 1
        if weight is None or declared is None or is_kept:
            continue
        old, transposed = _operand(product)
        new = rounded(weight, declared.format)
        product.replace_input_with(old, job.edit.weight(Transposed.of(new) if transposed else new))
        job.report.matches += 1


def _operand(product: Node) -> tuple[Node, bool]:
    """The weight, and whether it is [inputs, outputs]."""
    args = arguments(product)
    return args.get("weight") or args["mat2"], args.get("transposed", "mat2" in args)


def _matrix(product: Node) -> Recipe | None:
    """The weight as [outputs, inputs], if it comes from the checkpoint."""
    node, transposed = _operand(product)
    if (stored := recipe(node)) is None or isinstance(stored, Constant):
        return None
    return Transposed.of(stored) if transposed else stored


def _scheme(job: Job, weights: Iterable[Recipe | None]) -> Scheme | None:
    wanted, scheme = job.config.quantization, job.exported.scheme
    random = job.config.skip_loading_weights
    found = (
        (scheme.default, *scheme.targets.values())
        if random
        else (w and w.quantized for w in weights)
    )
    if not (held := {each.format.name for each in found if each}):
        return None if wanted is None else Scheme(default=Declared(FORMATS[wanted]))
    if wanted not in (None, *held):
        raise ConfigError(
            f"quantization is {wanted}, but the checkpoint is already in {min(held)}, "
            "and rounding twice would lose accuracy"
        )
    return scheme if random else None
