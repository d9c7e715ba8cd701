"""Admission turns a caller's prompt and options into a request, or refuses them."""
