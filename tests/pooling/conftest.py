import pytest
import torch

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.factory import build_engine


@pytest.fixture
def engine_of():
    engines, threads = [], torch.get_num_threads()

    def engine_of(model, **settings):
        settings = {"dtype": "float32"} | settings
        engines.append(build_engine(EngineSettings(model=str(model), **settings)))
        return engines[-1]

    yield engine_of
    for engine in engines:
        engine.close()
    torch.set_num_threads(threads)
