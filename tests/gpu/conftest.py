import importlib.util

import pytest


@pytest.fixture(params=["triton", "flashinfer"])
def backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"needs {request.param}")
    return request.param
