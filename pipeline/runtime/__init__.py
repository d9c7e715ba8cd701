"""The running engine: its stages' task, its requests and their output."""
