"""The service's log: writing it, and reading it back."""
