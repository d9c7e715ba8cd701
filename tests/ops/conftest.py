import httpx
import pytest

from support.commands import PATIENCE, serving


@pytest.fixture(scope="session")
def catalog_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("catalog") / "watched.txt").write_text("mug")
    return path


@pytest.fixture(scope="session")
def server(tiny, catalog_file):
    catalogs = "--catalog", f"watched={catalog_file}", "--watch-catalogs", "--admin-key", "secret"
    with serving(tiny, "--kv-cache-tokens", 16384, *catalogs) as server:
        yield server


@pytest.fixture
async def client(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, trust_env=False) as client:
        yield client
