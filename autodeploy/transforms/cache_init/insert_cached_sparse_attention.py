from torch.fx import Node

from autodeploy.custom_ops import sparse_attention, sparse_indices
from autodeploy.custom_ops.sparse_attention import indexer_state, sparse_state
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import value
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.cache_init.caches import add_states
from autodeploy.transforms.cache_init.insert_cached_mla_attention import K, V, check_latent
from autodeploy.transforms.patterns import Call, Capture


@register_pass(Stage.CACHE_INIT, required=True)
def insert_cached_sparse_attention(job: Job) -> None:
    """Page an indexer's keys, and the keys and values, or the latents, that it chooses among.

    sparse_attention(q, k, v, sparse_indices(...))  ->  both with state=states[i], step=step
    """
    job.rewrite(Call(sparse_attention, Capture("q"), K, V, ...), keep_latent)
    job.report.matches = 0
    add_states(job, sparse_indices, indexer_state)
    add_states(job, sparse_attention, sparse_state)


def keep_latent(
    edit: Editor, root: Node, q: Node, latent: Node, key: Node, expansion: Node, end: int
) -> Node:
    check_latent(q, latent, key, expansion, end)
    one_head = edit.reshape(latent, [1, -1, 1, value(latent).shape[-1]])
    return edit.amend(root, k=key, v=one_head, expansion=expansion)
