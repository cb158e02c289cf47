import pytest
import torch

from autodeploy.custom_ops import Rotation, rope


@pytest.mark.parametrize(("rotary", "interleaved"), [(24, False), (8, False), (16, True)])
def test_rope_on_a_slice_of_each_head(kernel_device, rotary, interleaved):
    from autodeploy.custom_ops.kernels import rope as kernels

    x = torch.randn(1, 5, 3, 40, device=kernel_device)[..., 16:]
    rotation = Rotation(*torch.randn(2, 1, 5, rotary, device=kernel_device), interleaved)
    torch.testing.assert_close(kernels.rope(x, rotation), rope(x, rotation))
