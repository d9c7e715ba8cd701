"""A server of OpenAI's API, as a benchmark's target."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp

from ..server.tls import Authorities
from ..server.wire import Json
from .driver import Reply
from .load import BenchError, Load, Request

_QUOTED = 300  # An error shows this many characters of a reply.


class ServerTarget:
    def __init__(self, session: aiohttp.ClientSession, base: str, model: str, vocabulary: int) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self._session = session
        self._base = base

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        url: str,
        model: str | None,
        api_key: str | None,
        vocabulary: int,
        authorities: Authorities | None = None,
    ) -> AsyncIterator["ServerTarget"]:
        """Connects to a server. Without a model, it takes the first that the server lists."""
        base = _base(url)
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            # The load alone decides how many run at once.
            connector=aiohttp.TCPConnector(limit=0, ssl=authorities.context if authorities else True),
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            yield cls(session, base, model or await _first_model(session, base), vocabulary)

    async def send(self, load: Load, request: Request, reply: Reply) -> None:
        route = "chat/completions" if load.form == "chat" else "completions"
        body = {"model": self.model} | _body(load, request)
        usage, endings = None, {}
        async with self._session.post(f"{self._base}/{route}", json=body, allow_redirects=False) as response:
            await _check(response)
            async for message in _messages(response):
                usage = message.get("usage") or usage
                for choice in message.get("choices") or ():
                    index = choice.get("index", 0)
                    if load.streamed and _has_output(choice):
                        reply.record_chunk(index)
                    if choice.get("finish_reason"):
                        endings[index] = choice["finish_reason"]
        if len(endings) != load.sequences:
            raise BenchError(f"the reply ended with {len(endings)} of {load.sequences} choices finished")
        if not usage:
            raise BenchError("the reply has no usage, so its tokens cannot be counted. Try --no-stream.")
        reply.prompt_tokens = int(usage["prompt_tokens"])
        reply.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
        reply.output_tokens = int(usage["completion_tokens"])
        # Some servers count only one choice. Their finish reasons then vouch for the others.
        if reply.output_tokens == request.output_tokens and set(endings.values()) == {"length"}:
            reply.output_tokens *= load.sequences


def _base(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise BenchError(f"--url is {url!r}: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise BenchError(f"--url is {url!r}; give the API's base, such as http://127.0.0.1:8000/v1")
    if parts.username is not None:
        raise BenchError("--url holds credentials, which the report would show. Use --api-key.")
    return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    timeout = aiohttp.ClientTimeout(total=30)
    try:
        async with session.get(f"{base}/models", timeout=timeout, allow_redirects=False) as response:
            await _check(response)
            return str(_parsed(await response.read())["data"][0]["id"])
    except (aiohttp.ClientError, BenchError, TimeoutError, LookupError, TypeError, ValueError) as error:
        cause = str(error) or type(error).__name__
        raise BenchError(f"cannot list the models at {base}/models: {cause}") from error


def _body(load: Load, request: Request) -> Json:
    """The body holds nothing that the load leaves at its default, since some servers lack fields."""
    body: Json = {"max_tokens": request.output_tokens, **load.sampling}
    if load.form == "chat":
        body["messages"] = [{"role": "user", "content": request.prompt}]
    else:
        body["prompt"] = request.prompt
    if load.sequences > 1:
        body["n"] = load.sequences
    if load.beams > 1:
        body["use_beam_search"] = True
    if load.ignore_eos:
        body["ignore_eos"] = True
    if load.streamed:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise BenchError(f"HTTP {response.status}: {_error_text(await response.read())}")


async def _messages(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    if response.content_type != "text/event-stream":
        yield _parsed(await response.read())
        return
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield _parsed(data)


def _parsed(data: bytes) -> Json:
    try:
        message = json.loads(data)
    except ValueError:
        message = None
    if not isinstance(message, dict) or message.get("error"):
        raise BenchError(f"the server sent: {_error_text(data)}")
    return message


def _error_text(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])[:_QUOTED]
    except (ValueError, LookupError, TypeError):
        return data[:_QUOTED].decode(errors="replace")


def _has_output(choice: Json) -> bool:
    """A token may have no text. But a chat's opening chunk, and a bare closing one, stand for no token."""
    delta = choice.get("delta") or {}
    if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
        return True
    return not (delta.get("role") or choice.get("finish_reason"))
