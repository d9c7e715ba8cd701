"""`prompt_logprobs` as a count, which is answered in vLLM's form."""

from itertools import repeat

from ...pipeline import Engine, InvalidRequest, Stream
from .logprobs import MIN_LOGPROB, Top, likeliest, token_label
from .protocol.replies import RankedTokens

MAX_RANKED = 1 << 20  # This counts the prompts' tokens and their listed alternatives together.


def check_ranked_size(streams: list[Stream], count: int) -> None:
    entries = sum(len(stream.prompt_token_ids) for stream in streams) * (1 + count)
    if entries > MAX_RANKED:
        message = f"prompt_logprobs would list {entries:,} tokens; the limit is {MAX_RANKED:,}"
        raise InvalidRequest(f"{message}. Lower it, or give true.", "prompt_logprobs")


def ranked_logprobs(engine: Engine, stream: Stream, count: int) -> list[RankedTokens | None]:
    """Gives, for each position but the first, the prompt's own token and then the `count` likeliest."""

    def position(token: int, logprob: float | None, top: Top | None) -> RankedTokens | None:
        if logprob is None:
            return None
        ranks = {each: rank for rank, each in enumerate(top or (), 1)}
        listed = {token: logprob} | likeliest(top or {}, count)
        return {
            str(each): {
                "logprob": max(value, MIN_LOGPROB),
                "rank": ranks.get(each),
                "decoded_token": token_label(each, engine.token_bytes(each)),
            }
            for each, value in listed.items()
        }

    tops = stream.prompt_top_logprobs or repeat(None)
    return list(map(position, stream.prompt_token_ids, stream.prompt_logprobs or (), tops))
