import pytest

from tests.engine.driving import SMOL, build
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine-models")


@pytest.fixture(scope="session")
def llama(tiny_folder):
    """A tiny model with one token for each byte."""
    return tiny_model("llama", tiny_folder)


@pytest.fixture(scope="module", params=["continuous", "dynamic"])
def engine(request, llama):
    return build(llama, batching=request.param)


@pytest.fixture(scope="module")
def smol():
    return build(SMOL)
