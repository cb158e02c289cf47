from collections import Counter
from collections.abc import Iterable

from torch.fx import Node

from autodeploy.checkpoint.recipes import OneDnnPacked
from autodeploy.custom_ops import paged_attention
from autodeploy.custom_ops.backends import BACKENDS
from autodeploy.custom_ops.registry import OPS, Implementation
from autodeploy.errors import ConfigError
from autodeploy.graph.nodes import arguments, fake_arguments, op_name
from autodeploy.transforms import Job, PassOptions, Stage, register_pass


class Options(PassOptions):
    references: bool = False  # run every op but attention as its plain-torch reference


@register_pass(Stage.FUSION, Options, required=True)
def select_kernels(job: Job) -> None:
    """Bind each op to the fastest implementation that supports its arguments and the device.

    linear(x, weight)  ->  kernels.linear.linear(x, weight)

    All attention sites share one backend, which is left in `meta["attention_backend"]`.
    """
    backend = job.module.meta["attention_backend"] = _attention_backend(job)
    choices: Counter[str] = Counter()
    for node in [node for node in job.module.graph.nodes if node.target in OPS]:
        if node.target is paged_attention:
            chosen: Implementation | None = backend
        else:
            candidates = () if job.options.references else OPS[node.target].implementations  # type: ignore[index]
            chosen = next((c for c in candidates if not _objection(job, c, [node])), None)
        choices[f"{op_name(node)}: {chosen.name if chosen else 'reference'}"] += 1
        if chosen is not None:
            _bind(job, node, chosen)
    job.report.notes += [f"{choice} x{count}" for choice, count in choices.items()]


def _attention_backend(job: Job) -> Implementation:
    sites, wanted = job.calls_of(paged_attention), job.config.attn_backend
    objections = {}
    for backend in BACKENDS:
        if backend.name == wanted or (wanted == "auto" and backend.automatic):
            objections[backend.name] = _objection(job, backend, sites)
            if objections[backend.name] is None:
                return backend
            job.report.notes.append(f"not {backend.name} attention: {objections[backend.name]}")
    fitting = ", ".join(b.name for b in BACKENDS if not _objection(job, b, sites))
    raise ConfigError(
        f"attn_backend {wanted} cannot serve this model: {objections[wanted]}. These can: {fitting}"
    )


def _objection(job: Job, candidate: Implementation, nodes: Iterable[Node]) -> str | None:
    reasons = (candidate.support.objection(job.target, fake_arguments(node)) for node in nodes)
    return next(filter(None, reasons), None)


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
