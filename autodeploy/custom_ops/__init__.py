"""The ops of an autodeploy graph. Each is a function whose body is its plain-torch reference."""

from autodeploy.custom_ops.add_rms_norm import add_rms_norm
from autodeploy.custom_ops.attention import AttentionOptions, attention
from autodeploy.custom_ops.expert_linear import expert_linear
from autodeploy.custom_ops.gated_activation import gated_activation
from autodeploy.custom_ops.linear import linear
from autodeploy.custom_ops.moe import Experts, moe
from autodeploy.custom_ops.paged_attention import paged_attention
from autodeploy.custom_ops.paged_mla_attention import paged_mla_attention
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.rope import Rotation, rope
from autodeploy.custom_ops.routing import Router
from autodeploy.custom_ops.select_rows import select_rows
from autodeploy.custom_ops.streams import fork, join
from autodeploy.custom_ops.weights import dequantize, lookup

__all__ = [
    "AttentionOptions",
    "Experts",
    "Norm",
    "Rotation",
    "Router",
    "add_rms_norm",
    "attention",
    "dequantize",
    "expert_linear",
    "fork",
    "gated_activation",
    "join",
    "linear",
    "lookup",
    "moe",
    "paged_attention",
    "paged_mla_attention",
    "rms_norm",
    "rope",
    "select_rows",
]
