import httpx
import pytest

from support.commands import PATIENCE, serving


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny, "--kv-cache-tokens", 16384) as server:
        yield server


@pytest.fixture
async def client(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, trust_env=False) as client:
        yield client
