"""The gateway, which takes every HTTP request and relays it to a replica."""
