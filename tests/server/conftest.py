import pytest

from tests.server.harness import RESPONSE_TEMPLATE, Served, deploy


@pytest.fixture(scope="module")
def served():
    with deploy() as llm, Served(llm, response_template=RESPONSE_TEMPLATE) as served:
        yield served
