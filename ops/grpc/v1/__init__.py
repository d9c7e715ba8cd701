"""The protocol, and what `make proto` generates from it."""
