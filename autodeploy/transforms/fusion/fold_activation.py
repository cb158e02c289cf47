from autodeploy.custom_ops import linear
from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.activations import activated, activation_name
from autodeploy.transforms.patterns import Anything, Call

LINEAR = Call(linear, Anything(), Anything(), Anything(), name="producer")


@register_pass(Stage.FUSION)
def fold_activation(job: Job) -> None:
    """Apply an ungated MLP's activation in the epilogue of its first linear layer.

    gelu(linear(x, weight))  ->  linear(x, weight, activation="gelu")
    """
    job.rewrite(
        activated(LINEAR),
        lambda edit, root, producer: edit.amend(producer, activation=activation_name(root)),
    )
