import pytest


def pytest_collect_file():
    """The GPU tests also run where these are missing, and pytest imports every file for them."""
    for package in (
        "fastapi",
        "jsonschema",
        "llguidance",
        "openai",
        "prometheus_client",
        "uvicorn",
    ):
        pytest.importorskip(package)


@pytest.fixture(scope="module")
def served():
    from tests.server.harness import RESPONSE_TEMPLATE, Served, deploy

    with deploy() as llm, Served(llm, response_template=RESPONSE_TEMPLATE) as served:
        yield served
