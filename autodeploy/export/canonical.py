"""From a skeleton to the canonical graph, whose weights still have the model's own names."""

import torch
from torch import nn
from torch.fx import GraphModule

from autodeploy.custom_ops import expert_linear, is_long, select_rows
from autodeploy.export.attention_sites import canonicalize_attention
from autodeploy.export.eager_attention import canonicalize_eager_attention
from autodeploy.export.expert_loops import replace_expert_loops
from autodeploy.export.expert_major import unfold_expert_major
from autodeploy.export.hooks import expert_site, is_long_site
from autodeploy.export.length_rope import tabulate_length_rope
from autodeploy.export.ngrams import canonicalize_ngrams
from autodeploy.export.normalize import normalize
from autodeploy.export.packing import CASTS, SEQUENCE_OPS, check_packing
from autodeploy.export.positions import use_position_ids
from autodeploy.export.recurrent_sites import canonicalize_recurrences
from autodeploy.export.refusal import refuse
from autodeploy.export.sorted_experts import unsort_experts
from autodeploy.export.trace import lift, trace
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import op_name, static_shape, value
from autodeploy.graph.tidy import tidy


def canonical_graph(model: nn.Module, max_seq_len: int) -> GraphModule:
    tabulate_length_rope(model, max_seq_len)
    replace_expert_loops(model)
    module = lift(trace(model, max_seq_len))
    use_position_ids(module)
    canonicalize_attention(module, max_seq_len)
    canonicalize_eager_attention(module, max_seq_len)
    canonicalize_recurrences(module)
    edit = Editor(module)
    for hook, op in ((expert_site, expert_linear), (is_long_site, is_long)):
        for site in module.graph.find_nodes(op="call_function", target=hook):
            edit.at(site).replace(site, edit.call(op, *site.args))
    unfold_expert_major(module)
    unsort_experts(module)
    canonicalize_ngrams(module)
    tidy(module)
    check_packing(module)
    output, logit_rows = module.graph.output_node(), module.graph.find_nodes(op="placeholder")[2]
    (logits,) = output.all_input_nodes
    if not any(node.target in SEQUENCE_OPS for node in module.graph.nodes):
        raise refuse(logits, "the model has neither attention nor a recurrent layer")
    if static_shape(value(logits))[:-1] != [1, -1]:
        raise refuse(logits, "the model does not give one row of logits for each token")
    if op_name(logits) in CASTS and value(logits).dtype == torch.float32:
        logits = logits.all_input_nodes[0]  # the sampler is faster on 16 bits, and loses nothing
    output.args = (Editor(module).call(select_rows, logits, logit_rows),)
    normalize(module)
    return module
