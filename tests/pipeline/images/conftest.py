import pytest

from headrace.models.vision.idefics3 import Idefics3
from headrace.pipeline import Engine
from support.pictures import save_image_model


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny Idefics3."""
    folder = tmp_path_factory.mktemp("seeing")
    save_image_model(folder)
    return folder


@pytest.fixture
def encoded(monkeypatch):
    """The images that have reached the encoder."""
    images, tiles = [], Idefics3.tiles

    def watched(self, image, tiled):
        images.append(image)
        return tiles(self, image, tiled)

    monkeypatch.setattr(Idefics3, "tiles", watched)
    return images


@pytest.fixture
async def viewer(seeing):
    async with Engine.open(seeing, kv_cache_tokens=16384, max_step_tokens=50) as engine:
        yield engine
