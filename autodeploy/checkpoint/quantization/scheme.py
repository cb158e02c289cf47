"""What a quantization config declares.

Stored tensors decide how each layer is read. The config adds what they cannot say, such as the
size of a block that an edge cuts short, and stands in for them when the weights are random.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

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


@dataclass(frozen=True)
class Scheme:
    method: str | None = None  # None if the checkpoint declares nothing
    default: Format | None = None  # of linear layers and experts
    targets: tuple[tuple[str, Format], ...] = ()  # modules with a format of their own
    ignore: tuple[str, ...] = ()
    block_rows: int = BLOCK  # the rows that share a scale in block FP8
    fp8_cache: bool = False
    zero_points: str = "plain"  # GPTQ's first format stores them less one, by "nibble" or "word"

    def declared(self, module: str) -> Format | None:
        """The format that `module` has if it is quantized."""
        return next((f for target, f in self.targets if names(target, module)), self.default)

    def ignores(self, module: str) -> bool:
        return any(names(entry, module) for entry in self.ignore)


def names(entry: str, module: str) -> bool:
    """Whether `entry` names `module`: as `re:` and a regex, or as a glob over whole components."""
    if entry.startswith("re:"):
        return re.match(entry[3:], module) is not None
    if "*" not in entry:  # the usual case, and lists can be long
        return f".{entry}." in f".{module}."
    return fnmatchcase(f".{module}.", f"*.{entry}.*")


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
        scheme = _choose(READERS, str(method).lower(), "quantization method")(settings)
        for entry in (*scheme.ignore, *(target for target, _ in scheme.targets)):
            names(entry, "")  # a bad regex fails here
        return scheme
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"the quantization config is malformed: {error!r}") from error


def _modelopt(settings: Settings) -> Scheme:
    def format_of(entry: Settings) -> Format:
        return _choose(MODELOPT_ALGORITHMS, entry["quant_algo"], "ModelOpt algorithm")

    mixed = settings["quant_algo"] in ("MIXED_PRECISION", None)  # None: only the cache is
    layers = settings.get("quantized_layers") or {}
    return Scheme(
        "modelopt",
        None if mixed else format_of(settings),
        tuple((module, format_of(entry)) for module, entry in layers.items()),
        _listed(settings, "exclude_modules", "ignore"),
        fp8_cache=_is_fp8_cache(
            settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
        ),
    )


def _compressed_tensors(settings: Settings) -> Scheme:
    if settings.get("transform_config"):
        raise CheckpointError("the checkpoint's weights are rotated (`transform_config`)")
    _choose(
        {"dense": 0}, (settings.get("sparsity_config") or {}).get("format", "dense"), "sparsity"
    )
    default, targets, block_rows = None, [], BLOCK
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
        targets += [(target, format) for target in group["targets"]]
        default = format if "Linear" in group["targets"] else default
    ignore, cache = _listed(settings, "ignore"), _is_fp8_cache(settings.get("kv_cache_scheme"))
    return Scheme("compressed-tensors", default, tuple(targets), ignore, block_rows, cache)


def _fp8(settings: Settings) -> Scheme:
    _choose({"e4m3": 0}, settings.get("fmt") or "e4m3", "FP8 type")
    _choose({"fp8": 0}, settings.get("expert_dtype") or "fp8", "expert type")
    rows, columns = settings.get("weight_block_size") or (BLOCK, None)
    ignore = _listed(settings, "modules_to_not_convert", "ignored_layers")
    return Scheme("fp8", FP8._replace(group=_group(columns)), (), ignore, rows)


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", None, (("experts", MXFP4),), _listed(settings, "modules_to_not_convert"))


def _awq(settings: Settings) -> Scheme:
    layout = settings.get("version") or settings.get("format") or "gemm"
    _choose({"gemm": 0}, layout.lower(), "AWQ layout")
    return Scheme("awq", _int4(settings), (), _listed(settings, "modules_to_not_convert"))


def _gptq(settings: Settings) -> Scheme:
    by_word = "gptqmodel" in str(settings.get("meta")).lower()
    layouts = {"gptq": "word" if by_word else "nibble", "gptq_v2": "plain"}
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    rules = settings.get("dynamic") or {}
    return Scheme(
        "gptq",
        _int4(settings),
        tuple(
            (f"re:{rule.removeprefix('+:')}", _int4({**settings, **changes}))
            for rule, changes in rules.items()
            if not rule.startswith("-:")
        ),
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


def _int4(settings: Settings) -> Format:
    _choose({4: 0}, settings.get("bits", settings.get("w_bit", 4)), "number of bits")
    return Format("int4", _group(settings.get("group_size", settings.get("q_group_size", BLOCK))))


def _group(size: int | None) -> int | None:
    return size if size and size > 0 else None


def _kind(arguments: Settings) -> str:
    return f"{arguments.get('type', 'int')}{arguments['num_bits']}"


def _is_fp8_cache(declared: Settings | str | None) -> bool:
    kind = _kind(declared) if isinstance(declared, Mapping) else declared or "none"
    return _choose({"fp8": True, "float8": True, "none": False}, kind.lower(), "KV cache type")


def _listed(settings: Settings, *keys: str) -> tuple[str, ...]:
    lists: Iterable[Iterable[str]] = (settings.get(key) or () for key in keys)
    return tuple(dict.fromkeys(entry for entries in lists for entry in entries))


def _choose(known: Mapping[Any, Any], name: object, what: str) -> Any:
    if name not in known:
        options = ", ".join(map(str, known))
        raise CheckpointError(f"the checkpoint's {what} is {name}; autodeploy reads {options}")
    return known[name]
