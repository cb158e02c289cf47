"""The tiny models of architectures.yaml."""

import copy
import functools
from pathlib import Path

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models import Exporter, sensitive

TYPES = yaml.safe_load(Path(__file__).with_name("architectures.yaml").read_text())["types"]


def build(model_type, **changes):
    config = AutoConfig.for_model(model_type, **copy.deepcopy(TYPES[model_type] | changes))
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    torch.manual_seed(0)
    return sensitive(AutoModelForCausalLM.from_config(config, **plain))


@functools.cache
def exported_type(model_type):
    return Exporter(build(model_type))
