import importlib.util
import os

import pytest
import torch
from huggingface_hub import constants

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_graph_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)  # which would move too
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def interpreter(monkeypatch):
    """Triton's interpreter, which runs kernels on the CPU."""
    if HAS_GPU:
        pytest.skip("the kernels are compiled for the GPU in this process")
    module = pytest.importorskip("triton.runtime.interpreter")
    patch_tensor = module._patch_lang_tensor

    # Triton 3.6 reads a loop bound as int(array), which numpy 2.4 and later refuse.
    def with_loop_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    # Triton 3.9 broadcasts a scalar comparison as integers, which it then refuses as a mask.
    def store(builder, pointers, values, mask, *others):
        mask = module.TensorHandle(mask.data.astype(bool), mask.dtype)
        return masked_store(builder, pointers, values, mask, *others)

    def load(builder, pointers, mask, *others):
        mask = module.TensorHandle(mask.data.astype(bool), mask.dtype)
        return masked_load(builder, pointers, mask, *others)

    masked_load = module.InterpreterBuilder.create_masked_load
    masked_store = module.InterpreterBuilder.create_masked_store
    monkeypatch.setattr(module.InterpreterBuilder, "create_masked_load", load)
    monkeypatch.setattr(module, "_patch_lang_tensor", with_loop_bounds)
    monkeypatch.setattr(module.InterpreterBuilder, "create_masked_store", store)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where a Triton kernel can run."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    return torch.device(request.param)


@pytest.fixture
def half(kernel_device):
    """The interpreter's bfloat16 arithmetic is wrong, so there float16 stands in."""
    return torch.bfloat16 if kernel_device.type == "cuda" else torch.float16


@pytest.fixture(params=["triton", "flashinfer"])
def backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"needs {request.param}")
    return request.param
