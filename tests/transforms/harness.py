"""Running passes on small hand-written graphs."""

import torch
from torch.export import Dim

from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Target
from autodeploy.export import Exported
from autodeploy.export.normalize import normalize
from autodeploy.export.trace import lift
from autodeploy.graph.nodes import op_name
from autodeploy.transforms import Pipeline, Report


class Function(torch.nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function = function
        self.model = torch.nn.ParameterDict(weights)

    def forward(self, x, y, z):
        return self.function(x, y, z, **self.model)


class Rewritten:
    """`function(x, y, z, **weights)` after the named passes, checked against the function."""

    def __init__(self, passes, function, shapes=((1, 5, 16),) * 3, dtype=torch.float32, **weights):
        weights = {
            name: torch.randn(shape).to(dtype) if isinstance(shape, tuple) else shape
            for name, shape in weights.items()
        }
        module = Function(function, weights).requires_grad_(False)
        inputs = tuple(torch.randn(shape).to(dtype) for shape in shapes)
        tokens = Dim("tokens")
        dynamic = [{shape.index(5): tokens} if 5 in shape else None for shape in shapes]
        graph = lift(torch.export.export(module, inputs, dynamic_shapes=dynamic, strict=False))
        normalize(graph)

        pipeline, self.report = Pipeline(Layers()), Report()
        pipeline.order = [*passes, "load_weights"]
        pipeline.run(
            graph, Exported(graph, weights, 64, 0), Target(torch.device("cpu")), self.report
        )
        torch.testing.assert_close(graph(*inputs), module(*inputs))
        self.exact = torch.equal(graph(*inputs), module(*inputs))
        self.ops = [op_name(node) for node in graph.graph.nodes if node.op == "call_function"]
        self.matches = self.report[passes[-1]].matches
        self.reasons = [site.reason for site in self.report[passes[-1]].declined]

    def declined(self, text):
        return self.matches == 0 and len(self.reasons) == 1 and text in self.reasons[0]


def normalised(x, eps=0.01):
    x = x.float()
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
