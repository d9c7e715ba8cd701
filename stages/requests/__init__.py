"""A request: its options and their validation, its admitted form, and its errors."""
