import pytest

from tests.release.second import recipe as second


@pytest.fixture
def recipe():
    return second
