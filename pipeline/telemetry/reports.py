"""What an engine says of itself."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    model: str
    architecture: str
    device: str
    dtype: str
    quantize: str | None
    kernels: str
    instruction_level: str | None  # Of the native kernels.
    threads: int
    vocab_size: int
    hidden_size: int
    max_model_len: int
    kv_cache_tokens: int
    has_tokenizer: bool
    has_chat_template: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class StageStats:
    steps: int  # That the stage has passed on.
    queued: int  # Messages in its inbox.
    seconds: float  # That it has held steps, its waits for the device included.


@dataclass(frozen=True, slots=True, kw_only=True)
class Histogram:
    bounds: tuple[float, ...]  # The most seconds that each bucket takes.
    counts: tuple[int, ...]  # Of each bucket alone. One more holds what is above every bound.
    seconds: float  # The sum of all.


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    requests_running: int
    requests_waiting: int  # Admitted, and waiting for rows or blocks.
    blocks_total: int
    blocks_used: int  # Held by requests.
    blocks_cached: int  # Held by nobody, and kept for the prefix cache.
    stalled_seconds: float  # Since a step in flight last moved. 0 if there is none.
    weights_intact: bool = True  # False after an update that failed half way.
    # The rest count from the engine's start.
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int  # Run through the model, for prompts and output alike.
    computed_rows: int  # One for each sequence in each step.
    output_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int  # Of the drafted ones.
    requests_ended: dict[str, int]  # By outcome.
    latencies: dict[str, Histogram]
    stages: dict[str, StageStats]
