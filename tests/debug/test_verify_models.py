"""Right models that `verify` could take for wrong."""

import pytest

from autodeploy import verify
from tests.export.test_length_rope import dynamic, longrope
from tests.tiny import build


@pytest.mark.parametrize("exporter", [longrope, dynamic])
def test_rope_that_changes_within_the_lengths_of_the_requests(exporter):
    assert verify(exporter().model, device="cpu", max_seq_len=128).passed


def test_a_float32_object_with_a_table_in_a_buffer_runs_in_bfloat16():
    assert verify(build("xglm", num_layers=1), device="cpu", dtype="bfloat16").passed
