"""The formats in which quantized weights are held. Readers translate into them, and ops read them.

Every scale belongs to one row, so matrices of one format stack without touching a value.
"""

from autodeploy.formats.quantized import (
    FP8,
    MXFP4,
    NVFP4,
    Format,
    Matrix,
    Quantized,
    bits_per_weight,
)

__all__ = ["FP8", "MXFP4", "NVFP4", "Format", "Matrix", "Quantized", "bits_per_weight"]
