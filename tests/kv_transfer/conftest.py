import pytest

from tests.kv_transfer.peers import peers


@pytest.fixture
def start():
    with peers() as start:
        yield start
