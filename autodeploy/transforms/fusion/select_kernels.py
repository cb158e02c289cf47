from collections import Counter

from torch.fx import Node

from autodeploy.checkpoint.recipes import OneDnnPacked
from autodeploy.custom_ops import paged_attention, paged_mla_attention
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.registry import OPS, Implementation
from autodeploy.errors import ConfigError
from autodeploy.graph.nodes import arguments, fake_arguments, op_name
from autodeploy.transforms import Job, PassOptions, Stage, register_pass

ATTENTION_OPS = (paged_attention, paged_mla_attention)


class Options(PassOptions):
    references: bool = False  # run every op but attention as its plain-torch reference


@register_pass(Stage.FUSION, Options, required=True)
def select_kernels(job: Job) -> None:
    """Bind each op to the fastest implementation that supports its arguments and the device.

    linear(x, weight)  ->  kernels.linear.linear(x, weight)

    All attention sites share one backend, which is left in `meta["attention_backend"]`.
    """
    backend = job.module.meta["attention_backend"] = _attention_backend(job)
    job.module.meta["capability"] = job.target.capability
    choices: Counter[str] = Counter()
    for node in [node for node in job.module.graph.nodes if node.target in OPS]:
        node.meta["scratch"] = OPS[node.target].scratch(fake_arguments(node))
        chosen: Implementation | None = None
        if node.target in ATTENTION_OPS:
            chosen = _named(node, backend.name)
        elif not job.options.references:
            candidates = OPS[node.target].implementations
            chosen = next((c for c in candidates if not _objection(job, c, node)), None)
        choices[f"{op_name(node)}: {chosen.name if chosen else 'reference'}"] += 1
        if chosen is not None:
            _bind(job, node, chosen)
    job.report.notes += [f"{choice} x{count}" for choice, count in choices.items()]


def _attention_backend(job: Job) -> Implementation:
    sites = [node for op in ATTENTION_OPS for node in job.calls_of(op)]
    wanted = job.config.attn_backend

    def objection(name: str) -> str | None:
        return next(filter(None, (_objection(job, _named(n, name), n) for n in sites)), None)

    for backend in BACKENDS:
        if backend.name == wanted or (wanted == "auto" and backend.automatic):
            if (reason := objection(backend.name)) is None:
                return backend
            job.report.notes.append(f"not {backend.name} attention: {reason}")
    fitting = ", ".join(backend.name for backend in BACKENDS if not objection(backend.name))
    raise ConfigError(
        f"attn_backend {wanted} cannot serve this model: {reason}. These can: {fitting}"
    )


def _named(node: Node, name: str) -> Implementation:
    return next(c for c in OPS[node.target].implementations if c.name == name)  # type: ignore[index]


def _objection(job: Job, candidate: Implementation, node: Node) -> str | None:
    return candidate.support.objection(job.target, fake_arguments(node))


def _bind(job: Job, node: Node, chosen: Implementation) -> None:
    if chosen.packs_weight and len((weight := arguments(node)["weight"]).users) == 1:
        packed = job.edit.weight(OneDnnPacked.of(weight.meta["recipe"]))
        node.replace_input_with(weight, packed)  # a tied weight stays as it is, and so stays one
    with job.module.graph.inserting_before(node):
        function = getattr(chosen.load(), op_name(node))
        bound = job.module.graph.call_function(function, node.args, node.kwargs)
    bound.meta = node.meta | {"implementation": chosen}
    job.edit.replace(node, bound)
    job.report.matches += 1
