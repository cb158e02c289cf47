"""Turning traced attention calls into canonical ops, keeping the meaning of their masks."""

from torch.fx import GraphModule, Node

from autodeploy.custom_ops import AttentionOptions, attention, sparse_attention
from autodeploy.export.hooks import attention_site, mask_marker
from autodeploy.export.indexers import canonical_indices
from autodeploy.export.masks import Probe
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, op_name, static_shape, value

KEEPS_MASK = {"alias", "slice", "to", "_to_copy", "clone", "contiguous", "expand"}


def canonicalize_attention(module: GraphModule, max_seq_len: int) -> None:
    edit = Editor(module)
    masks: dict[Node, tuple[int | None, int | None]] = {}
    chosen: dict[Node, Node | None] = {}  # layers may share an indexer
    for site in module.graph.find_nodes(op="call_function", target=attention_site):
        args = arguments(site)
        if cause := args["objection"] or shape_objection(args["q"], args["k"], args["v"]):
            raise refuse(site, cause)
        window, chunk = None, None
        if args["mask"] is not None:  # transformers' eager attention heeds only the mask
            marker = _find_marker(args["mask"], site)
            if marker not in masks:
                probe = Probe(site, max_seq_len)
                local_size = arguments(marker)["local_size"]
                masks[marker] = probe.classify(probe.allowed(marker), local_size)
            window, chunk = masks[marker]
        options = AttentionOptions(args["scale"], window, chunk, args["softcap"])
        q, k, v, sinks = (args[name] for name in ("q", "k", "v", "sinks"))
        if (indices := args["indices"]) and indices not in chosen:
            chosen[indices] = canonical_indices(edit.at(site), indices, max_seq_len)
        if chosen.get(indices) is None:
            out = edit.at(site).call(attention, q, k, v, options, sinks)
        elif options == AttentionOptions(options.scale):
            out = edit.at(site).call(
                sparse_attention, q, k, v, chosen[indices], options.scale, sinks
            )
        else:
            raise refuse(site, "sparse attention has a window, chunks or a softcap")
        edit.replace(site, out)


def shape_objection(*qkv: Node) -> str | None:
    q, k, v = (static_shape(value(node)) for node in qkv)
    if any(shape[:2] != [1, -1] for shape in (q, k, v)):
        return "attention does not have one query, key and value for each token"
    if k[2] != v[2] or q[2] % k[2]:
        return f"{q[2]} query heads cannot share {k[2]} key heads and {v[2]} value heads"
    if len({value(node).dtype for node in qkv}) > 1:
        return "attention's queries, keys and values have different dtypes"
    return None


def _find_marker(mask: Node, site: Node) -> Node:
    while not calls(mask, mask_marker):
        if op_name(mask) not in KEEPS_MASK:
            raise refuse(site, "the model builds or changes the attention mask itself")
        mask = mask.all_input_nodes[0]
    return mask
