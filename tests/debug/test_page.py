import html
import json
import os
import re
import shutil
import subprocess
from collections import OrderedDict
from pathlib import Path

import pytest
from torch import nn

from autodeploy import explain
from tests.models import tiny_model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --window-size=1400,900 --virtual-time-budget=10000"""
HOSTILE = "<img src=x onerror=hacked=1>'\"</title></svg></script><script>hacked=1</script>"

READER = f"<script>{Path(__file__).with_name('reader.js').read_text()}</script>"


def read_in_chromium(page, folder):
    if CHROMIUM is None:
        pytest.skip("needs chromium")
    assert not re.search(r"<link|url\(|@import|(src|href)=\"[^#]", page)  # it fetches nothing
    (folder / "read.html").write_text(page + READER, encoding="utf-8")
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}"]
    command += ["--dump-dom", (folder / "read.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return json.loads(html.unescape(done.stdout.split("SEEN")[1]))


def test_the_page_of_profile(saved, run, tmp_path):
    unfused = "--set", "transforms.fuse_gemms.enabled=false"
    run("profile", saved(), "--html", tmp_path / "page.html", *unfused)
    seen = read_in_chromium((tmp_path / "page.html").read_text(encoding="utf-8"), tmp_path)
    pages = seen["pages"]
    assert seen["first"] == ["overview"] and not seen["clipped"] and not seen["overlapping"]
    assert pages["pass-fuse_swiglu"]["removed"] == ["linear", "linear", "gated_activation"]
    assert pages["pass-fuse_swiglu"]["added"] == ["linear"]
    assert "switched off" in pages["pass-fuse_gemms"]["text"]
    for name in ("overview", "pass-fold_norm"):
        assert re.search(r"also used by.*q_proj.*modeling_llama\.py:\d", pages[name]["text"], re.S)
    assert re.search(r"Decode at batch 1.*GB/s.*Compiling", pages["timings"]["text"], re.S)
    assert "triton: it runs on cuda" in pages["kernels"]["text"]
    order = list(pages)
    assert seen["outside"] == ["linear"]
    assert seen["previous"] == order[order.index("pass-fold_norm") - 1]


def test_names_from_the_model_stay_text(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.__class__ = type(HOSTILE, (type(model),), {"__module__": type(model).__module__})
    attention = model.model.layers[0].self_attn
    attention.q_proj = nn.Sequential(OrderedDict({HOSTILE: attention.q_proj}))
    page = explain(model, device="cpu", transforms={"fuse_gemms": {"enabled": False}}).html()
    assert HOSTILE not in page
    seen = read_in_chromium(page, tmp_path)
    assert not seen["hacked"] and seen["title"].startswith(HOSTILE)
    assert all(HOSTILE in seen["pages"][name]["text"] for name in ("overview", "kernels"))
