from functools import cache

import pytest

from rl.run.memory.shape import ModelShape
from tests.support.published import write_config


@pytest.fixture(scope="session")
def shape_of(tmp_path_factory):
    """Of a published model, from a folder that has no weights."""
    return cache(lambda name: ModelShape.read(write_config(name, tmp_path_factory.mktemp("config"))))
