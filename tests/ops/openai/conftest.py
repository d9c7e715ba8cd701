import httpx
import openai
import pytest

from headrace.ops.http.app import create_app


@pytest.fixture
def api(server, client):
    """OpenAI's own client, of the server process."""
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=client, max_retries=0)


@pytest.fixture
async def model(api):
    return (await api.models.list()).data[0].id


@pytest.fixture
def app(engine):
    """A client of an application in this process, for tests that reach into its engine."""
    transport = httpx.ASGITransport(create_app(engine, served_model_names=["first", "org/second"]))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost")
