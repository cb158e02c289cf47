"""Time each multi-stream pass against running its branches in order, and against folding them.

python benchmarks/streams.py [MODEL]
"""

import sys

import torch

from autodeploy.bench.run import timer_for
from autodeploy.checkpoint.source import open_checkpoint
from autodeploy.config import Layers
from autodeploy.custom_ops.registry import Target
from autodeploy.deploy import deploy
from autodeploy.export import export_model
from autodeploy.transforms import Pipeline

SETTINGS = {
    "skip_loading_weights": True,
    "max_seq_len": 1024,
    "max_num_tokens": 1024,
    "cuda_graph_config": {"batch_sizes": [1, 16], "token_counts": [128]},
}
ON, OFF = {"enabled": True}, {"enabled": False}

# Without `schedule_streams`, a marked branch stays apart from the other and runs in order.
PIPELINES = {
    "both folded (default)": {},
    "shared expert in order": {"multi_stream_moe": ON, "schedule_streams": OFF},
    "shared expert on a side stream": {"multi_stream_moe": ON},
    "latent branch in order": {"multi_stream_mla_attn": ON, "schedule_streams": OFF},
    "latent branch on a side stream": {"multi_stream_mla_attn": ON},
}


def main(model: str = "benchmarks/models/glm-4.7-flash") -> None:
    config, target = Pipeline(Layers(SETTINGS)).config, Target.of(torch.device("cuda", 0))
    checkpoint = open_checkpoint(model, config)
    exported = export_model(checkpoint, config, torch.bfloat16)
    for title, transforms in PIPELINES.items():
        pipeline = Pipeline(Layers(SETTINGS, {"transforms": transforms}))
        with deploy(exported, pipeline, target, None, checkpoint.generation_config) as llm:
            timer = timer_for(llm)
            one, sixteen = timer.step_ms(1, 128, 256), timer.step_ms(16, 32, 48)
        print(f"{title:<32}batch 1: {one:.3f} ms, batch 16: {sixteen:.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
