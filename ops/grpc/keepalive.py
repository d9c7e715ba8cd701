"""Pings end a connection whose other end has stalled or is gone. TCP takes 15 minutes, or for ever."""

MAX_OPTION = 2**31 - 1  # No option of gRPC's may be larger.


def keepalive_options(interval: float, timeout: float) -> dict[str, int]:
    """Returns options for a channel or a server. Both times are in seconds."""
    return {
        "grpc.keepalive_time_ms": min(int(1000 * interval), MAX_OPTION),
        "grpc.keepalive_timeout_ms": min(int(1000 * timeout), MAX_OPTION),
        "grpc.http2.ping_timeout_ms": min(int(1000 * timeout), MAX_OPTION),
        "grpc.http2.max_pings_without_data": 0,
    }
