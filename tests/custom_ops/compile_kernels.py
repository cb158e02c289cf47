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
from autodeploy.config import parse_assignment
from autodeploy.custom_ops.backends.triton_backend import Planner
from autodeploy.custom_ops.kernels.penalties import penalise
from autodeploy.custom_ops.kernels.sampling import pick_tokens
from autodeploy.custom_ops.kernels.scores import score_tokens
from autodeploy.custom_ops.penalise import History
from autodeploy.custom_ops.pick_tokens import Draw
from autodeploy.custom_ops.step import StepShape
from autodeploy.runtime.states import States
from autodeploy.runtime.step_buffer import StepBuffer


def compile_instead_of_launching(capability, compiled):
    class AbsentDriver:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    def compile_only(self, *args, grid, warmup, **kwargs):
        compiled.add(run(self, *args, grid=grid, warmup=True, **kwargs))

    triton.runtime.driver.set_active(AbsentDriver())
    run, triton.JITFunction.run = triton.JITFunction.run, compile_only


def run_steps(folder, capability, *assignments):
    meta = torch.device("meta")
    hybrid = "linear_attention" in getattr(AutoConfig.from_pretrained(folder), "layer_types", ())
    settings = {"model_kwargs": {"num_hidden_layers": 4 if hybrid else 2}, "max_seq_len": 4096}
    graph, _ = build_graph(
        folder, [*map(parse_assignment, assignments)], capability=divmod(capability, 10), **settings
    )
    sites = graph.meta["attention_sites"]
    caches = [torch.empty(2, *s.page_shape(32), dtype=s.cache_dtype, device=meta) for s in sites]
    states = States(graph.meta.get("state_sites", []), 256, meta)
    memories = (caches, states.tensors) if hybrid else (caches,)
    buffer = StepBuffer(StepShape(2048, 256, 256, 8), 256, 1, 32, meta)
    shapes = StepShape(1, 1, 1, 0), StepShape(16, 16, 16, 8), StepShape(2048, 1, 0, 1)
    for shape in shapes:
        inputs, paging = buffer.views(shape)
        step = buffer.stage([], shape, paging)
        step.plan = Planner(sites, 32, 256, meta).plan(step, captured=True)
        step.others = (step,) * len(graph.meta.get("block_tables", ()))
        states.stage([], step)
        logits = graph(
            inputs.token_ids[None], inputs.positions[None], inputs.logit_rows, step, *memories
        )
    floats = torch.empty(1, device=meta)
    ids = floats.long()
    penalise(logits[0], History(ids, buffer.samples[:, 0], ids, 1), floats)
    pick_tokens(logits[0], Draw(floats, ids), buffer.samples)
    score_tokens(logits[0], ids, 5)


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
    compile_instead_of_launching(int(sys.argv[2]), kernels)
    run_steps(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
    print(json.dumps([resources(kernel) for kernel in kernels]))
