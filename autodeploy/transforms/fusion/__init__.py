"""Passes that merge canonical ops, and then choose their kernels."""
