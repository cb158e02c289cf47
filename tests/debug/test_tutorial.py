"""Each step of docs/tutorial.md, on a tiny GPT-2."""

import json
import re
import shutil
from pathlib import Path

import pytest

from autodeploy import ConfigError

ROOT = Path(__file__).parents[2]
NAME = "fuse_add_layer_norm"
CODE = (ROOT / "examples" / f"{NAME}.py").read_text()


@pytest.fixture
def edited(saved, run, tmp_path):
    def edited(command, old="", new="", *arguments):
        assert old in CODE
        (tmp_path / f"{NAME}.py").write_text(CODE.replace(old, new))
        config = shutil.copy(ROOT / "examples" / f"{NAME}.yaml", tmp_path)
        return json.loads(run(command, saved("gpt2"), "--config", config, "--json", *arguments)[1])

    return edited


def our_pass(explanation):
    return next(entry for entry in explanation["passes"] if entry["name"] == NAME)


def test_the_page_shows_the_example_and_it_is_short():
    assert len(CODE.splitlines()) <= 30
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    assert CODE in blocks and (ROOT / "examples" / f"{NAME}.yaml").read_text() in blocks


def test_it_fuses_every_norm_and_verifies(edited):
    found = our_pass(edited("explain"))
    assert (found["matches"], found["declined"]) == (5, [])
    assert edited("verify")["passed"]


def test_without_shared_it_declines_and_expect_matches_says_why(edited):
    found = our_pass(edited("explain", ", shared=True", ""))
    assert found["matches"] == 1 and sum(sites["count"] for sites in found["declined"]) == 4
    assert all("`add` is also used by `add`" in sites["reason"] for sites in found["declined"])
    with pytest.raises(ConfigError, match=r"expected 5, found 1; it declined: .*also used"):
        edited("explain", ", shared=True", "", "--set", f"transforms.{NAME}.expect_matches=5")


def test_with_another_epsilon_verify_names_it(edited):
    culprit = edited("verify", "x, y, w, b, eps)\n", "x, y, w, b, 1e-3)\n")["culprit"]
    assert (culprit["pass_name"], culprit["module"]) == (NAME, "transformer.h.0.ln_1")
    assert "add_layer_norm(" in culprit["call"]


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        (
            ", ...)",
            ")",
            r"closest at transformer\.h\.0\.ln_1 .*`cudnn_enable` of .* is False, not True",
        ),
        (
            "aten.add.Tensor",
            "aten.sub.Tensor",
            r"`input` of .* is `aten.add.Tensor`, not `aten.sub.Tensor`",
        ),
        (
            'Capture("y")',
            'Weight("y")',
            "`other` of `aten.add.Tensor` is .*capture does not accept",
        ),
        ('Capture("y")', 'Capture("x")', "two different things under `aten.add.Tensor`"),
        ("aten.layer_norm", "aten.group_norm", "has no call of `aten.group_norm.default`"),
        ("aten.layer_norm.default", "aten.layer_norm", "the graph calls `aten.layer_norm.default`"),
        ("rewrite(NORM", "rewrite(Anything()", "must be a `Call`"),
    ],
)
def test_a_pattern_that_fits_nowhere_gets_its_closest_miss(edited, old, new, note):
    (found,) = our_pass(edited("explain", old, new))["notes"]
    assert re.search(note, found)
