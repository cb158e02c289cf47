import torch
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.checkpoint.recipes import Transposed
from autodeploy.custom_ops import dequantize, linear, lookup, moe, paged_mla_attention
from autodeploy.custom_ops.registry import HALF_DTYPES
from autodeploy.custom_ops.weights import kernel_objection
from autodeploy.formats import Quantized
from autodeploy.graph.nodes import arguments, calls, op_name
from autodeploy.transforms import Job, PassOptions, Stage, register_pass

aten = torch.ops.aten

# FX imports the class of a named tuple among a call's arguments, but not of one inside another.
IMPORTS = "from autodeploy.formats import Format, Quantized\n"


class Options(PassOptions):
    fp8_inputs: bool = True  # false keeps inputs in 16 bits, even where the checkpoint rounds them


@register_pass(Stage.FUSION, Options)
def keep_weights_quantized(job: Job) -> None:
    """Give each op a quantized weight's codes and scales, in place of the weight.

    linear(x, weight)  ->  linear(x, Quantized(format, codes, scales, ...))

    An op that cannot read them gets a copy that is expanded in each step. Without this pass,
    weights are dequantized once while they load, and take as much memory as if they never were.
    """
    for node in job.module.graph.find_nodes(op="get_attr"):
        recipe = node.meta["recipe"]
        transposed = isinstance(recipe, Transposed)
        if (parts := (recipe.source if transposed else recipe).quantized) is None:
            continue
        weight = _for_target(job, parts._replace(dtype=recipe.dtype)).map(job.edit.weight)
        for user in list(node.users):
            _give(job, user, node, weight, transposed)
        job.report.matches += 1
    if job.report.matches:
        job.module.graph.on_generate_code(lambda _: lambda lines: [IMPORTS, *lines])


def _for_target(job: Job, parts: Quantized) -> Quantized:
    has_cores = (job.target.capability or (0, 0)) >= (8, 9) and parts.dtype in HALF_DTYPES
    fp8_inputs = parts.format.fp8_inputs and has_cores and job.options.fp8_inputs
    return parts._replace(format=parts.format._replace(fp8_inputs=fp8_inputs))


def _give(job: Job, user: Node, old: Node, weight: Quantized, transposed: bool) -> None:
    edit = job.edit.at(user)
    if not transposed and calls(user, aten.embedding.default):
        edit.replace(user, edit.call(lookup, weight, arguments(user)["indices"]))
    elif not transposed and _reads_quantized(user, old, weight):
        user.args = map_arg(user.args, lambda node: weight if node is old else node)
    else:
        job.decline(user, f"`{op_name(user)}` cannot read this weight, so each step expands it")
        expanded = edit.call(dequantize, weight)
        user.replace_input_with(
            old, edit.call(aten.mT.default, expanded) if transposed else expanded
        )


def _reads_quantized(user: Node, old: Node, weight: Quantized) -> bool:
    if calls(user, moe):
        return old in arguments(user)["experts"]
    if calls(user, paged_mla_attention):
        return kernel_objection(map_arg(weight, lambda node: node.meta["val"])) is None
    return calls(user, linear) and arguments(user)["weight"] is old
