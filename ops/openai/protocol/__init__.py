"""The JSON of requests, replies and errors."""
