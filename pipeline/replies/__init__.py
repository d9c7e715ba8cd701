"""Replies to messages: what they demand of a request, and how their text is read."""
