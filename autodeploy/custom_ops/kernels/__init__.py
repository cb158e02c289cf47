"""Triton kernels. The reference of each is the op of the same name in `custom_ops`."""
