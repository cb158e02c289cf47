"""The errors that autodeploy raises on purpose. Each message names the cause."""

from autodeploy.outputs import RequestOutput


class AutoDeployError(Exception):
    """The base of every error below."""


class ConfigError(AutoDeployError):
    """A setting is unknown, invalid, or cannot be met on this machine."""


class CheckpointError(AutoDeployError):
    """The model's files are missing, damaged, or disagree with its architecture."""


class UnsupportedModelError(AutoDeployError):
    """The model computes something that autodeploy cannot serve correctly."""


class RequestError(AutoDeployError):
    """One request is invalid or failed. The engine and other requests are unaffected."""

    # Set when a request fails while running: the whole call's results, finished or not.
    results: list[RequestOutput] | None = None
