"""A plugin of passes that are each slightly wrong, at one site in the last of two layers."""

from autodeploy.custom_ops import linear, paged_attention, rms_norm
from autodeploy.custom_ops.registry import custom_op
from autodeploy.graph.nodes import arguments, op_name, origin
from autodeploy.transforms import Stage, register_pass


def site(job, op, module):
    nodes = job.module.graph.nodes
    return next(n for n in nodes if op_name(n) == op.__name__ and module in origin(n).module)


def amend(job, node, **changes):
    job.edit.replace(node, job.edit.at(node).amend(node, **changes))


@register_pass(Stage.PATTERN_MATCHER)
def wrong_epsilon(job):
    node = site(job, rms_norm, "layers.1.post_attention_layernorm")
    amend(job, node, norm=arguments(node)["norm"]._replace(eps=0.01))


@register_pass(Stage.CACHE_INIT)
def shared_cache(job):
    """Right for a whole prompt, and wrong from the first decode."""
    first, second = job.calls_of(paged_attention)
    amend(job, second, cache=arguments(first)["cache"])


@register_pass(Stage.FUSION)
def wrong_gelu(job):
    amend(job, site(job, linear, "layers.1.mlp"), activation="gelu")


@register_pass(Stage.WEIGHT_LOAD)
def rounded_weight(job):
    weight = getattr(job.module, arguments(site(job, linear, "layers.1.mlp"))["norm"].weight.target)
    weight.copy_(weight.bfloat16())


@register_pass(Stage.COMPILE)
def wrong_offset(job):
    node = site(job, linear, "layers.1.self_attn")
    node.update_kwarg("norm", node.kwargs["norm"]._replace(offset=0.002))


@custom_op(fake=lambda args: args["x"])
def one_token_only(x):
    return x.view(x.shape[-1]).view(x.shape)


@register_pass(Stage.FUSION)
def crash(job):
    node = site(job, linear, "layers.1.mlp")
    amend(job, node, x=job.edit.at(node).call(one_token_only, arguments(node)["x"]))


@custom_op(fake=lambda args: args["x"])
def widen(x):
    return x.double()


@register_pass(Stage.FUSION)
def wrong_dtype(job):
    node = site(job, linear, "layers.1.mlp")
    amend(job, node, x=job.edit.at(node).call(widen, arguments(node)["x"]))
