import functools

import pytest

from autodeploy import cli, deploy
from tests.models import tiny_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model."""

    @functools.cache
    def saved(model_type="llama"):
        folder = tmp_path_factory.mktemp(model_type)
        changes = {"head_dim": ...} if model_type == "gpt2" else {}
        tiny_model(model_type, **changes).save_pretrained(folder)
        return str(folder)

    return saved


_EXPORTS = {}


@pytest.fixture(autouse=True)
def shared_exports(monkeypatch):
    """Export takes most of the time, and gives the same graph for the same folder."""
    export_model = deploy.export_model

    def export_once(checkpoint, config, dtype):
        if checkpoint.folder is None:
            return export_model(checkpoint, config, dtype)
        settings = config.skip_loading_weights, config.max_seq_len, str(config.model_kwargs)
        if (key := (checkpoint.folder, dtype, *settings)) not in _EXPORTS:
            _EXPORTS[key] = export_model(checkpoint, config, dtype)
        return _EXPORTS[key]

    monkeypatch.setattr(deploy, "export_model", export_once)


@pytest.fixture(autouse=True)
def no_forced_collections(monkeypatch):
    """They free large models between builds, and take longer than a tiny model's build."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def run(capsys):
    """The exit status and the output of a command on the CPU."""

    def run(*arguments):
        status = cli.app([*map(str, arguments), "--set", "device=cpu"], standalone_mode=False)
        return status or 0, capsys.readouterr().out

    return run
