import pytest

from blockq.store.jobs.records import Jobs
from tests.cli.conftest import blockq, command, on_queue, own_surroundings, start

__all__ = ["blockq", "command", "on_queue", "own_surroundings", "start"]


@pytest.fixture
def jobs(link):
    return Jobs(link)
