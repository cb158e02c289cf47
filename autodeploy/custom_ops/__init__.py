"""The ops of an autodeploy graph. Each is a function whose body is its plain-torch reference."""

from autodeploy.custom_ops.add_rms_norm import add_rms_norm
from autodeploy.custom_ops.attention import AttentionOptions, attention
from autodeploy.custom_ops.causal_conv import causal_conv
from autodeploy.custom_ops.expert_linear import expert_linear
from autodeploy.custom_ops.gated_activation import gated_activation
from autodeploy.custom_ops.gated_rms_norm import gated_rms_norm
from autodeploy.custom_ops.is_long import is_long
from autodeploy.custom_ops.linear import linear
from autodeploy.custom_ops.moe import Experts, moe
from autodeploy.custom_ops.paged_attention import paged_attention
from autodeploy.custom_ops.paged_mla_attention import paged_mla_attention
from autodeploy.custom_ops.recent import recent
from autodeploy.custom_ops.recurrence import Decay, Delta, recurrence
from autodeploy.custom_ops.rms_norm import Norm, rms_norm
from autodeploy.custom_ops.rope import Rotation, rope
from autodeploy.custom_ops.routing import Router
from autodeploy.custom_ops.select_rows import select_rows
from autodeploy.custom_ops.sparse_attention import sparse_attention, sparse_indices
from autodeploy.custom_ops.streams import fork, join
from autodeploy.custom_ops.weights import dequantize, lookup

__all__ = [
    "AttentionOptions",
    "Decay",
    "Delta",
    "Experts",
    "Norm",
    "Rotation",
    "Router",
    "add_rms_norm",
    "attention",
    "causal_conv",
    "dequantize",
    "expert_linear",
    "fork",
    "gated_activation",
    "gated_rms_norm",
    "is_long",
    "join",
    "linear",
    "lookup",
    "moe",
    "paged_attention",
    "paged_mla_attention",
    "recent",
    "recurrence",
    "rms_norm",
    "rope",
    "select_rows",
    "sparse_attention",
    "sparse_indices",
]
