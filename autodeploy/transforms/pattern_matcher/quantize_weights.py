import torch
from torch.fx import Node

from autodeploy.checkpoint.quantization.rounded import rounded
from autodeploy.checkpoint.quantization.scheme import Scheme, names
from autodeploy.checkpoint.recipes import Constant, Transposed
from autodeploy.custom_ops import expert_linear
from autodeploy.errors import ConfigError
from autodeploy.formats import FP8, NVFP4
from autodeploy.graph.nodes import arguments, calls, origin, recipe, value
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
    if (scheme := _scheme(job)) is None:
        return
    choices = (arguments(site)["ids"] for site in job.calls_of(expert_linear))
    heads_and_routers = _products_before(job.module.graph.output_node(), *choices)
    for product in (node for target in PRODUCTS for node in job.calls_of(target)):
        args, module = arguments(product), origin(product).module
        weight = args.get("weight") or args["mat2"]
        stored, format = recipe(weight), scheme.declared(module)
        if stored is None or isinstance(stored, Constant) or format is None:
            continue
        if product in heads_and_routers or value(product).shape[-1] == 1:
            continue
        if scheme.ignores(module) or any(names(entry, module) for entry in job.options.ignore):
            continue
        transposed = args.get("transposed", "mat2" in args)
        turn = Transposed.of if transposed else lambda recipe: recipe
        product.replace_input_with(weight, job.edit.weight(turn(rounded(turn(stored), format))))
        job.report.matches += 1


def _scheme(job: Job) -> Scheme | None:
    wanted, declared = job.config.quantization, job.exported.scheme
    formats = [declared.default, *(format for _, format in declared.targets)]
    if not (held := {format.name for format in formats if format}):
        return None if wanted is None else Scheme(default=FORMATS[wanted])
    if wanted not in (None, *held):
        raise ConfigError(
            f"quantization is {wanted}, but the checkpoint is already in {min(held)}, "
            "and rounding twice would lose accuracy"
        )
    return declared if job.config.skip_loading_weights else None


def _products_before(*nodes: Node) -> set[Node]:
    """The nearest products that these nodes are computed from."""
    seen, queue = set(nodes), list(nodes)
    while queue:
        if not calls(node := queue.pop(), *PRODUCTS):
            queue += (sources := set(node.all_input_nodes) - seen)
            seen |= sources
    return {node for node in seen if calls(node, *PRODUCTS)}
