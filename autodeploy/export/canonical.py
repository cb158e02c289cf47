"""From a skeleton to the canonical graph, whose weights still have the model's own names."""

from torch import nn
from torch.fx import GraphModule

from autodeploy.custom_ops import attention, expert_linear, select_rows
from autodeploy.export.attention_sites import canonicalize_attention
from autodeploy.export.hooks import expert_site
from autodeploy.export.normalize import normalize
from autodeploy.export.packing import check_packing, use_position_ids
from autodeploy.export.refusal import refuse
from autodeploy.export.trace import lift, trace
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import op_name, static_shape, value
from autodeploy.graph.tidy import tidy

OWN_ATTENTION = "the model never calls transformers' attention interface"


def canonical_graph(model: nn.Module, max_seq_len: int) -> GraphModule:
    module = lift(trace(model, max_seq_len))
    use_position_ids(module)
    canonicalize_attention(module, max_seq_len)
    edit = Editor(module)
    for site in module.graph.find_nodes(op="call_function", target=expert_site):
        edit.at(site).replace(site, edit.call(expert_linear, *site.args))
    tidy(module)
    has_attention = module.graph.find_nodes(op="call_function", target=attention)
    for node in () if has_attention else module.graph.nodes:
        if op_name(node) in ("softmax", "scaled_dot_product_attention"):
            raise refuse(node, OWN_ATTENTION)
    check_packing(module)
    output, logit_rows = module.graph.output_node(), module.graph.find_nodes(op="placeholder")[2]
    (logits,) = output.all_input_nodes
    if not has_attention:
        raise refuse(logits, OWN_ATTENTION)
    if static_shape(value(logits))[:-1] != [1, -1]:
        raise refuse(logits, "the model does not give one row of logits for each token")
    output.args = (Editor(module).call(select_rows, logits, logit_rows),)
    normalize(module)
    return module
