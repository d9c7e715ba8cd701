"""Separate prefill and decode servers: hand-overs over gRPC. Needs the extra `grpc`."""

from .. import grpc as _grpc  # noqa: F401  Its error says what to install.
