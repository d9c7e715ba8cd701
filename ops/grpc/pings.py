"""Pings end a connection whose other end has stalled or is gone. TCP takes 15 minutes, or for ever."""

MOST = 2**31 - 1  # Of any of gRPC's options.


def ping_options(every: float, patience: float) -> dict[str, int]:
    """For a channel or a server. Both are in seconds."""
    return {
        "grpc.keepalive_time_ms": min(int(1000 * every), MOST),
        "grpc.keepalive_timeout_ms": min(int(1000 * patience), MOST),
        "grpc.http2.ping_timeout_ms": min(int(1000 * patience), MOST),
        "grpc.http2.max_pings_without_data": 0,
    }
