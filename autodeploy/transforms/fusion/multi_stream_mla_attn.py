from autodeploy.custom_ops import paged_mla_attention
from autodeploy.graph.nodes import arguments
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.branches import mark_branch, private_ancestors


@register_pass(Stage.FUSION)
def multi_stream_mla_attn(job: Job) -> None:
    """Compute MLA's latent and rotary key beside its queries.

    paged_mla_attention(q(x), kv(x))  ->  paged_mla_attention(q(x), join(kv(fork(x))))
    """
    for site in job.calls_of(paged_mla_attention):
        args = arguments(site)
        with job.site(site) as edit:
            mark_branch(edit, site, private_ancestors(site, (args["latent"], args["key"])))
