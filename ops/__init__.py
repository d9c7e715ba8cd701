"""Running Headrace: the command line and the HTTP service."""
