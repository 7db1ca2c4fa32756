import pytest

from crossband import Matcher


@pytest.fixture(scope="session")
def matcher():
    return Matcher()
