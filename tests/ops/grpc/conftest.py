"""One server for all: a tiny model that reads images, with a key, a catalog and a long context."""

import pytest

from headrace.ops.grpc import Client
from support.commands import serving
from support.pictures import save_image_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    save_image_model(folder := tmp_path_factory.mktemp("grpc"))
    (folder / "shop.csv").write_text("id,text\nm-1,mug\nm-2,mug\nk,kettle\nt,teapot\n")
    return folder


@pytest.fixture(scope="package")
def server(model):
    flags = "--grpc-port", 0, "--api-key", "sesame", "--catalog", f"shop={model / 'shop.csv'}"
    with serving(model, "--kv-cache-tokens", 16384, *flags) as server:
        yield server


@pytest.fixture
def address(server):
    return server.wait_for("grpc.listening")["address"]


@pytest.fixture
async def client(address):
    async with Client.open(address, api_key="sesame") as client:
        yield client
