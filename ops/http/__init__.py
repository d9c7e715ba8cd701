"""The HTTP server: its socket, its middleware and its routes."""
