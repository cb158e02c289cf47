import pytest
from transformers import AutoConfig

from autodeploy import ConfigError
from autodeploy.config import Layers
from autodeploy.debug.builds import with_layers
from autodeploy.deploy import Build
from autodeploy.transforms import Pipeline


def test_a_config_that_counts_its_layer_types_is_cut_or_refused(tmp_path, monkeypatch):
    config = AutoConfig.for_model("nemotron_h", hybrid_override_pattern="M*EM")
    config.save_pretrained(tmp_path)
    pipeline = Pipeline(Layers({"device": "cpu"}))
    cut = Build(tmp_path, with_layers(tmp_path, pipeline, 2)).checkpoint.config
    assert (cut.num_hidden_layers, cut.layer_types) == (2, config.layer_types[:2])

    monkeypatch.setattr(type(config), "num_hidden_layers", property(lambda _: 4, lambda *_: None))
    with pytest.raises(ConfigError, match="cannot be cut to 2 layers"):
        with_layers(tmp_path, pipeline, 2)
