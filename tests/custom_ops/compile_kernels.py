"""Compile the kernels of a few steps for a GPU that is not there, and print their spills.

It runs as a script, because a process that interprets Triton cannot also compile it.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from autodeploy import build_graph
from autodeploy.config import Layers, parse_assignment
from autodeploy.custom_ops.kernels.join import join_heads
from autodeploy.custom_ops.kernels.launch import compiling_ahead
from autodeploy.custom_ops.kernels.penalties import penalise
from autodeploy.custom_ops.kernels.sampling import pick_tokens
from autodeploy.custom_ops.kernels.scores import score_tokens
from autodeploy.custom_ops.penalise import History
from autodeploy.custom_ops.pick_tokens import Draw
from autodeploy.runtime.rehearsal import META, compiling_kernels
from autodeploy.transforms import Pipeline


def collect_instead_of_loading(capability, compiled):
    """A launch would now fail."""

    class AbsentDriver:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    triton.runtime.driver.set_active(AbsentDriver())
    triton.compiler.CompiledKernel.run = property(compiled.add)
    torch.cuda.current_device, torch.cuda.set_device = lambda: 0, lambda device: None


def compile_model(folder, capability, *assignments):
    hybrid = "linear_attention" in getattr(AutoConfig.from_pretrained(folder), "layer_types", ())
    settings = {"model_kwargs": {"num_hidden_layers": 4 if hybrid else 2}, "max_seq_len": 4096}
    layers = [*map(parse_assignment, assignments), settings]
    graph, _ = build_graph(folder, layers, capability=divmod(capability, 10))
    gpu = torch.device("cuda")
    with (
        compiling_kernels(graph, Pipeline(Layers(layers, {})).config, gpu),
        compiling_ahead(launch_the_rest),
    ):
        pass


def launch_the_rest():
    logits, floats = torch.empty(1, 50000, device=META).bfloat16(), torch.empty(1, device=META)
    ids = floats.long()
    score_tokens(logits, ids, 5)
    penalise(logits, History(ids, ids, ids, 1), floats)
    pick_tokens(logits, Draw(floats, ids), ids)
    join_heads(*logits.new_empty(9, 20, 256).tensor_split([192], -1))


def resources(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    waits = "griddepcontrol.wait" in kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "waits_if_chained": waits or not kernel.metadata.launch_pdl,
    }


if __name__ == "__main__":
    kernels = set()
    collect_instead_of_loading(int(sys.argv[2]), kernels)
    compile_model(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
    print(json.dumps([resources(kernel) for kernel in kernels]))
