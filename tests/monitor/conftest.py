import pytest

from tests.http.services import Services


@pytest.fixture
def services(redis_url, queue):
    with Services(redis_url, queue) as services:
        yield services
