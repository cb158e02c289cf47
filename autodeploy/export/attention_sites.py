"""Turning traced attention calls into canonical ops, keeping the meaning of their masks."""

import torch
from torch.fx import GraphModule, Node

from autodeploy.checkpoint.recipes import Constant
from autodeploy.custom_ops import AttentionOptions, attention
from autodeploy.export.hooks import PROBE_ROWS, attention_site, mask_marker, probe_rows
from autodeploy.export.refusal import refuse
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, calls, op_name, recipe, static_shape, value
from autodeploy.graph.tidy import ancestors, extract

KEEPS_MASK = {"alias", "slice", "to", "_to_copy", "clone", "contiguous", "expand"}


def canonicalize_attention(module: GraphModule, max_seq_len: int) -> None:
    edit = Editor(module)
    masks: dict[Node, tuple[int | None, int | None]] = {}
    for site in module.graph.find_nodes(op="call_function", target=attention_site):
        args = arguments(site)
        if cause := args["objection"] or _shape_objection(args["q"], args["k"], args["v"]):
            raise refuse(site, cause)
        window, chunk = None, None
        if args["mask"] is not None:  # transformers' eager attention heeds only the mask
            marker = _find_marker(args["mask"], site)
            if marker not in masks:
                masks[marker] = _classify(marker, site, max_seq_len)
            window, chunk = masks[marker]
        options = AttentionOptions(args["scale"], window, chunk, args["softcap"])
        q, k, v, sinks = (args[name] for name in ("q", "k", "v", "sinks"))
        edit.at(site).replace(site, edit.call(attention, q, k, v, options, sinks))


def _shape_objection(*qkv: Node) -> str | None:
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


def _classify(marker: Node, site: Node, length: int) -> tuple[int | None, int | None]:
    """Compute rows of the mask at full length, and return the (window, chunk) that gives them."""
    allowed, local_size, _ = arguments(marker).values()
    positions = torch.arange(length)
    edge = torch.arange(PROBE_ROWS // 4)
    spread = torch.linspace(0, length - 1, PROBE_ROWS // 2).long()
    rows = torch.cat((edge, spread, length - 1 - edge.flip(0))).clamp(0, length - 1)

    nodes = ancestors(allowed)
    position_ids = marker.graph.find_nodes(op="placeholder")[1]
    for node in nodes:
        computed = node.op == "call_function" or isinstance(recipe(node), Constant)
        if not computed and node is not position_ids:
            raise refuse(site, "the attention mask depends on the tokens or on weights")
    probes = [node for node in nodes if calls(node, probe_rows)]
    program = extract(nodes, [position_ids, *probes], allowed)
    mask = program(positions[None], *[rows] * len(probes)).expand(PROBE_ROWS, length)

    for window, chunk in ((None, None), (int(mask[-1].sum()), None), (None, local_size)):
        if torch.equal(mask, AttentionOptions(1.0, window, chunk).visible(rows, positions)):
            return window, chunk
    raise refuse(site, "the attention mask is not causal, a sliding window, or chunked")
