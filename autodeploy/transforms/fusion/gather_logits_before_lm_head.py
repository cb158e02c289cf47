import torch
from torch.fx import Node
from torch.fx.node import map_arg

from autodeploy.custom_ops import linear, rms_norm, select_rows
from autodeploy.graph.nodes import calls, is_pointwise, static_shape, token_axis, value
from autodeploy.transforms import Job, Stage, register_pass

aten = torch.ops.aten

ROW_WISE = (linear, rms_norm, aten.linear.default, aten.layer_norm.default, aten.to.dtype)


@register_pass(Stage.FUSION)
def gather_logits_before_lm_head(job: Job) -> None:
    """Compute logits only for the tokens that need them.

    select_rows(lm_head(norm(x)))  ->  lm_head(norm(select_rows(x)))
    """
    (selection,) = job.calls_of(select_rows)
    x, rows = selection.all_input_nodes
    tail = []
    while (source := _only_source(x)) is not None:
        tail.append((x, source))
        x = source
    if not tail:
        job.decline(x, "the logits do not come from a chain of ops that each work on one row")
        return

    edit = job.edit
    result = edit.at(selection).call(select_rows, x, rows)
    for node, source in reversed(tail):
        swap = {source: result}
        args, kwargs = map_arg((node.args, node.kwargs), lambda n, swap=swap: swap.get(n, n))  # type: ignore[misc]
        result = edit.at(node).call(node.target, *args, **kwargs)  # type: ignore[arg-type]
    edit.replace(selection, result)
    job.report.matches += 1


def _only_source(node: Node) -> Node | None:
    """The one per-token input of a row-wise op with one user."""
    if len(node.users) > 1 or not (calls(node, *ROW_WISE) or is_pointwise(node)):
        return None
    sources = [n for n in node.all_input_nodes if token_axis(value(n)) is not None]
    is_rows = len(sources) == 1 and static_shape(value(sources[0]))[:-1] == [1, -1]
    return sources[0] if is_rows else None
