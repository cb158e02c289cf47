import math

import torch

from autodeploy.transforms import Job, Stage, register_pass
from autodeploy.transforms.patterns import Call, Capture, OneOf

aten = torch.ops.aten

X = Capture("x")
FACTOR = math.sqrt(2 / math.pi)
CUBIC = OneOf((X + X**3 * 0.044715) * FACTOR, X * FACTOR * (X * 0.044715 * X + 1))
TANH = Call(aten.tanh.default, CUBIC)


@register_pass(Stage.PATTERN_MATCHER)
def match_gelu_pattern(job: Job) -> None:
    """Recognise GELU's tanh form where a model spells it out.

    0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))  ->  gelu(x, approximate="tanh")
    """
    job.rewrite(
        X * 0.5 * (TANH + 1), lambda edit, x: edit.call(aten.gelu.default, x, approximate="tanh")
    )
