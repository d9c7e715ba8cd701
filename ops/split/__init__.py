"""Separate prefill and decode servers: hand-overs over gRPC. Needs the extra `grpc`."""

from .. import grpc as _grpc  # noqa: F401  It says what to install.
from .roles import DecodeRole, PrefillRole

__all__ = ["DecodeRole", "PrefillRole"]
