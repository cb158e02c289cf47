from torch.fx import Node

from autodeploy.checkpoint.recipes import Stacked
from autodeploy.custom_ops import Experts, Router, linear, moe
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import value
from autodeploy.transforms import Decline, Job, Stage, register_pass
from autodeploy.transforms.patterns import Anything, Call, Capture, Weight
from autodeploy.transforms.stacking import merged

X = Capture("x")
ROUTED = Call(moe, X, Anything("experts"), router=Capture("router", bool), name="routed")
HIDDEN = Call(linear, X, Weight("up"), activation=Anything("activation"), gated=Anything("gated"))


@register_pass(Stage.FUSION)
def fold_shared_expert(job: Job) -> None:
    """Run a shared expert as one more expert, which every token takes with a weight of 1.

    moe(x, experts) + mlp(x)  ->  moe(x, cat(experts, mlp), router=Router(..., shared=1))
    """
    job.rewrite(ROUTED + Call(linear, HIDDEN, Weight("down")), fold)


def fold(
    edit: Editor,
    routed: Node,
    experts: Experts,
    router: Router,
    up: Node,
    down: Node,
    activation: str | None,
    gated: bool,
) -> Node:
    biased = experts.up_bias or experts.down_bias
    if biased or (experts.activation, experts.gated, experts.limit) != (activation, gated, None):
        raise Decline("the routed experts have biases or another activation")
    if experts.first is not None:
        raise Decline("the routed experts are split by rank")
    if value(router.weight).shape[0] + router.shared != value(experts.up).shape[0]:
        raise Decline("the router does not have one output for each expert")
    pairs = (experts.up, up), (experts.down, down)
    if any(value(many).shape[1:] != value(one).shape for many, one in pairs):
        raise Decline("the shared expert has another size than the routed ones")
    ups, downs = (
        edit.weight(merged(many.meta["recipe"], Stacked.of(one.meta["recipe"])))
        for many, one in pairs
    )
    router = router._replace(shared=router.shared + 1)
    return edit.amend(routed, experts=experts._replace(up=ups, down=downs), router=router)
