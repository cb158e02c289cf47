"""What a quantization config declares.

Stored tensors decide how each layer is read. The config adds what they cannot say, such as the
size of a block that an edge cuts short, and stands in for them when the weights are random.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from autodeploy.checkpoint.module_names import ModuleNames
from autodeploy.errors import CheckpointError
from autodeploy.formats import FP8, MXFP4, NVFP4, Format

MODELOPT_FILE = "hf_quant_config.json"
BLOCK = 128
BLOCK_FP8 = FP8._replace(group=BLOCK)
MODELOPT_ALGORITHMS = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8_PB_WO": BLOCK_FP8._replace(fp8_inputs=False),
}

Settings = Mapping[str, Any]


class Declared(NamedTuple):
    format: Format
    asymmetric: bool = False  # so it must store zero points
    reordered: bool = False  # so it must store each column's group


@dataclass
class Scheme:
    method: str | None = None  # None if the checkpoint declares nothing
    default: Declared | None = None  # for linear layers and experts
    targets: Mapping[str, Declared] = field(default_factory=dict)  # modules that differ
    ignore: Sequence[str] = ()
    block_rows: int = BLOCK  # the rows that share a scale in block FP8
    cache: str | None = None  # the KV cache's type, such as "fp8"
    zero_points: str = "plain"  # GPTQ's first format stores them less one, by "nibble" or "word"

    def __post_init__(self) -> None:
        self.ignored, self._targeted = ModuleNames(self.ignore), ModuleNames(self.targets)

    def declared(self, module: str) -> Declared | None:
        """What `module` is like if it is quantized."""
        target = self._targeted.find(module)
        return self.default if target is None else self.targets[target]


def read_scheme(config: Any, folder: Path) -> Scheme:
    declared = getattr(config, "quantization_config", None)
    declared = declared or getattr(config.get_text_config(), "quantization_config", None) or {}
    try:
        settings = {**declared, **declared.get("quantization", {})}
        if (folder / MODELOPT_FILE).exists():
            beside = json.loads((folder / MODELOPT_FILE).read_bytes())
            settings = {**beside, **beside.get("quantization", {}), **settings}
        if not settings:
            return Scheme()
        method = "modelopt" if "quant_algo" in settings else settings.get("quant_method")
        return _choose(READERS, str(method).lower(), "quantization method")(settings)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"the quantization config is malformed: {error!r}") from error


def _modelopt(settings: Settings) -> Scheme:
    def declared(entry: Settings) -> Declared | None:
        algorithm = (entry["quant_algo"] or "none").upper()  # none if only the cache is quantized
        if algorithm in ("MIXED_PRECISION", "NONE"):
            return None
        return Declared(_choose(MODELOPT_ALGORITHMS, algorithm, "ModelOpt algorithm"))

    layers = (settings.get("quantized_layers") or {}).items()
    return Scheme(
        "modelopt",
        declared(settings),
        {module: found for module, entry in layers if (found := declared(entry))},
        _listed(settings, "exclude_modules", "ignore"),
        cache=_cache(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")),
    )


def _compressed_tensors(settings: Settings) -> Scheme:
    if settings.get("transform_config"):
        raise CheckpointError("the checkpoint's weights are rotated (`transform_config`)")
    _choose(
        {"dense": 0}, (settings.get("sparsity_config") or {}).get("format", "dense"), "sparsity"
    )
    targets: dict[str, Declared] = {}
    block_rows = BLOCK
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        inputs, columns = group.get("input_activations"), weights.get("group_size")
        if weights.get("block_structure"):
            block_rows, columns = weights["block_structure"]
        formats = {
            "float8": Format("fp8", _group(columns), bool(inputs) and _kind(inputs) == "float8"),
            "float4": MXFP4 if columns == MXFP4.group else NVFP4,
            "int4": Format("int4", _group(columns)),
        }
        format = _choose(formats, _kind(weights), "compressed-tensors weight type")
        reordered = weights.get("actorder") in ("group", "dynamic", True)
        declared = Declared(format, not weights.get("symmetric", True), reordered)
        targets |= dict.fromkeys(group["targets"], declared)
    ignore, cache = _listed(settings, "ignore"), _cache(settings.get("kv_cache_scheme"))
    return Scheme("compressed-tensors", targets.get("Linear"), targets, ignore, block_rows, cache)


def _fp8(settings: Settings) -> Scheme:
    _choose({"e4m3": 0}, settings.get("fmt") or "e4m3", "FP8 type")
    _choose({"fp8": 0}, settings.get("expert_dtype") or "fp8", "expert type")
    rows, columns = settings.get("weight_block_size") or (BLOCK, None)
    ignore = _listed(settings, "modules_to_not_convert", "ignored_layers")
    return Scheme("fp8", Declared(FP8._replace(group=_group(columns))), {}, ignore, rows)


def _mxfp4(settings: Settings) -> Scheme:
    ignore = _listed(settings, "modules_to_not_convert")
    return Scheme("mxfp4", None, {"experts": Declared(MXFP4)}, ignore)


def _awq(settings: Settings) -> Scheme:
    layout = settings.get("version") or settings.get("format") or "gemm"
    _choose({"gemm": 0}, layout.lower(), "AWQ layout")
    return Scheme("awq", _int4(settings), {}, _listed(settings, "modules_to_not_convert"))


def _gptq(settings: Settings) -> Scheme:
    by_word = "gptqmodel" in str(settings.get("meta")).lower()
    layouts = {"gptq": "word" if by_word else "nibble", "gptq_v2": "plain"}
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    rules = settings.get("dynamic") or {}
    return Scheme(
        "gptq",
        _int4(settings),
        {
            f"re:{rule.removeprefix('+:')}": _int4({**settings, **changes})
            for rule, changes in rules.items()
            if not rule.startswith("-:")
        },
        tuple(f"re:{rule[2:]}" for rule in rules if rule.startswith("-:")),
        zero_points=_choose(layouts, layout.lower(), "GPTQ layout"),
    )


READERS = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
}


def _int4(settings: Settings) -> Declared:
    _choose({4: 0}, settings.get("bits", settings.get("w_bit", 4)), "number of bits")
    group = _group(settings.get("group_size", settings.get("q_group_size", BLOCK)))
    return Declared(Format("int4", group), reordered=bool(group and settings.get("desc_act")))


def _group(size: int | None) -> int | None:
    return size if size and size > 0 else None


def _kind(arguments: Settings) -> str:
    return f"{arguments.get('type', 'int')}{arguments['num_bits']}"


def _cache(declared: Settings | str | None) -> str | None:
    kind = _kind(declared) if isinstance(declared, Mapping) else (declared or "none").lower()
    return {"float8": "fp8", "none": None}.get(kind, kind)


def _listed(settings: Settings, *keys: str) -> tuple[str, ...]:
    lists: Iterable[Iterable[str]] = (settings.get(key) or () for key in keys)
    return tuple(dict.fromkeys(entry for entries in lists for entry in entries))


def _choose(known: Mapping[Any, Any], name: object, what: str) -> Any:
    if name not in known:
        options = ", ".join(map(str, known))
        raise CheckpointError(f"the checkpoint's {what} is {name}; autodeploy reads {options}")
    return known[name]
