import pytest


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    from tests.support.models import build_wide_model

    return build_wide_model(tmp_path_factory.mktemp("wide"))
