import pytest
import torch

from autodeploy import ConfigError, auto_deploy
from autodeploy.config import Layers, parse_assignment
from autodeploy.transforms import Pipeline


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def test_later_layers_win_and_sections_merge(write):
    first = write("max_batch_size: 2\nmax_num_tokens: 3\nkv_cache_config: {max_tokens: 64}", "a")
    second = write("max_batch_size: 4\nmax_num_tokens: 5", "b")
    assignment = parse_assignment("kv_cache_config.tokens_per_block=8")
    config = Pipeline(Layers([first, second, assignment], {"max_num_tokens": 6})).config
    assert (config.max_batch_size, config.max_num_tokens) == (4, 6)
    cache = config.kv_cache_config
    assert (cache.max_tokens, cache.tokens_per_block, cache.enable_block_reuse) == (64, 8, True)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffmax_batch_size: 7\r\nmodel_kwargs:\r\n  rms_norm_eps: 1e-5\r\n",
        "max_batch_size: 7\nmodel_kwargs: {rms_norm_eps: 1.0E-5}".encode("utf-16"),
        "max_batch_size: 007\nmodel_kwargs: {rms_norm_eps: .00001}\ntransforms:\n  fuse_gemms:\n",
        "---\nmax_batch_size: '7'  # note\nmodel_kwargs: {rms_norm_eps: 1e-05}\nkv_cache_config:\n",
    ],
)
def test_yaml_as_people_save_it(write, text):
    config = Pipeline(Layers(write(text))).config
    assert (config.max_batch_size, config.model_kwargs) == (7, {"rms_norm_eps": 1e-5})


def test_an_empty_file_changes_nothing(write):
    assert Pipeline(Layers(write("# nothing yet\n"))).config == Pipeline(Layers()).config


def test_torch_objects_and_the_trtllm_name_are_accepted():
    keywords = {"dtype": torch.float16, "device": torch.device("cpu"), "attn_backend": "trtllm"}
    config = Pipeline(Layers(None, keywords)).config
    assert (config.dtype, config.device, config.attn_backend) == ("float16", "cpu", "triton")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_batch_sise: 3", "max_batch_sise: unknown setting.*'max_batch_size'"),
        ("kv_cache_config: {max_token: 3}", r"kv_cache_config\.max_token: unknown.*'max_tokens'"),
        ("transforms: {fuse_swigl: {}}", "fuse_swigl: unknown pass.*'fuse_swiglu'"),
        ("transforms: {fuse_swiglu: {enable: no}}", "enable: unknown setting.*'enabled'"),
        ("transforms: {my_fp8_pass: {expect_matches: 3}}", "my_fp8_pass: unknown pass"),
        ("transforms: {fuse_swiglu: false}", "fuse_swiglu: input should be a mapping"),
        ("transforms: {load_weights: {enabled: false}}", "without this pass"),
        ("transforms: {fuse_gemms: {after: fold_nrom}}", "unknown pass.*'fold_norm'"),
        ("transforms: {fuse_gemms: {after: load_weights}}", "stays in its stage"),
        ("transforms: {fuse_gemms: {after: fuse_gemms}}", "circle"),
        ("max_batch_size: 0", "max_batch_size: input should be greater than 0, not 0"),
        ("max_batch_size: yes", "should be a number"),
        ("max_seq_len: 1:30", "'1:30'"),
        ("max_seq_len: 2024-13-45", "cannot be read"),
        ("cuda_graph_config: {batch_sizes: [1, two]}", r"batch_sizes\.1: .*'two'"),
        ("attn_backend: flash", "'torch', 'triton' or 'flashinfer', not 'flash'"),
        ("kv_cache_config: 4", "should be a mapping"),
        ("dtype: auto\ndevice: cpu\ndtype: float16", "line 3: the key 'dtype' appears twice"),
        ("dtype: auto\n\tdevice: cpu", r"line 2.*'\\tdevice: cpu'"),
        ("max_seq_len: 8\ndtype:\xa0auto\n", r"line 2: .*'dtype:\\xa0auto'"),
        ("a: [1\n", "line 2"),
        ("- a list", "key: value"),
        ("dtype: !!python/name:os.system", "line 1"),
        (b"dtype: \xe9", "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(write, text, message):
    innocent = write("max_num_tokens: 64\ntransforms: {fold_norm: {}}", "other.yaml")
    with pytest.raises(ConfigError, match=rf"mine\.yaml.*{message}"):
        Pipeline(Layers([write(text), innocent]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "no-such.yaml"}, "no-such.yaml: No such file"),
        ({"max_seq_length": 4}, "overrides: max_seq_length: .*'max_seq_len'"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"plugins": ["no-such.py"]}, "no-such.py failed to load"),
    ],
)
def test_settings_are_checked_before_the_model_is_opened(arguments, message):
    with pytest.raises(ConfigError, match=message):
        auto_deploy("./no/such/folder", **arguments)


def test_an_assignment_needs_an_equals_sign():
    with pytest.raises(ConfigError, match="KEY=VALUE"):
        parse_assignment("max_seq_len")
