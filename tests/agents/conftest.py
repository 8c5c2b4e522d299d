import pytest

from tests.support.agents import tuned_callers


@pytest.fixture(scope="session")
def callers(tmp_path_factory):
    return tuned_callers(tmp_path_factory.mktemp("callers"))
