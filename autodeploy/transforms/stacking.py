"""Merging the weights of several layers. Quantized ones keep their own codes and scales."""

from torch.fx import Node

from autodeploy.checkpoint.recipes import Concatenated, Filled, Recipe
from autodeploy.graph.editor import Editor
from autodeploy.graph.nodes import arguments, recipe
from autodeploy.transforms.matcher import Decline


def merged(*parts: Recipe) -> Recipe:
    try:
        return Concatenated.of(*parts)
    except ValueError as error:
        raise Decline(f"the weights cannot share a matrix: {error}") from error


def stack_weights(edit: Editor, members: list[Node]) -> tuple[Node, Node | None]:
    """The weight and bias of one linear layer whose outputs are those of `members`, in order."""
    weights, biases = [], []
    for member in members:
        args = arguments(member)
        if len(args["weight"].users) > 1:
            raise Decline("a weight is also used elsewhere, so it would be held twice")
        weights.append(weight := args["weight"].meta["recipe"])
        biases.append(recipe(args["bias"]) or Filled("zeros", weight.shape[:1], weight.dtype, 0))
    unbiased = all(isinstance(bias, Filled) for bias in biases)
    return edit.weight(merged(*weights)), None if unbiased else edit.weight(merged(*biases))
