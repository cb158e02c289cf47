import json
import runpy
from pathlib import Path

import pytest
import yaml

from autodeploy.config.layers import DEFAULTS
from tests.config.test_compatibility import THEIRS

ROOT = Path(__file__).parents[2]
PLUGIN = '''
from typing import Literal
from autodeploy.transforms import PassOptions, Stage, register_pass

class Options(PassOptions):
    mode: Literal["fast", "exact"] = "fast"  # how to round

@register_pass(Stage.PATTERN_MATCHER, Options)
def mine(job):
    """Do [nothing]."""
'''


def test_the_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated_files"]().items():
        assert path.read_text(encoding="utf-8") == text, "run python docs/generate.py"


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (DEFAULTS.read_text(), True),
        (THEIRS, True),
        ((ROOT / "examples/fuse_add_layer_norm.yaml").read_text(), True),
        ("", True),
        ("kv_cache_config:\ntransforms:\n  fuse_gemms:", True),
        ("max_batch_sise: 3", False),
        ("max_batch_size: 0", False),
        ("device: gpu", False),
        ("kv_cache_config: {tokens_per_block: many}", False),
        ("transforms: {select_kernels: {references: 3}}", False),
        ("transforms: {fuse_gemms: {references: true}}", False),
    ],
    ids=lambda given: str(given)[:30],
)
def test_the_published_schema_judges_files_as_the_loader_does(text, valid):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(DEFAULTS.with_name("schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    assert jsonschema.Draft202012Validator(schema).is_valid(yaml.safe_load(text)) == valid


def test_passes_lists_plugins_in_their_place_with_their_options(run, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    plugin = "--set", f"plugins=[{tmp_path / 'mine.py'}]"
    assert "mine  [pattern_matcher, not in the pipeline]" in run("passes", *plugin)[1]
    placed = *plugin, "--set", "transforms.mine.before=match_linear_pattern"
    printed = run("passes", *placed)[1]
    assert 'Do [nothing].\n\n    mode: fast or exact = "fast"  How to round' in printed
    names = [entry["name"] for entry in json.loads(run("passes", "--json", *placed)[1])]
    assert names[names.index("mine") + 1] == "match_linear_pattern"
    schema = json.loads(run("passes", "--schema", *placed)[1])
    assert schema["$defs"]["mine"]["properties"]["mode"]["enum"] == ["fast", "exact"]
