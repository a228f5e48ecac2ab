import pytest

from tests.images import save_vision_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a tiny SmolVLM, which takes the place of the usual tiny model in these tests."""
    return save_vision_model(tmp_path_factory.mktemp("vision-model"), "idefics3")
