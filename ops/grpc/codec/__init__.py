"""Conversions between the engine's values and protobuf messages."""
