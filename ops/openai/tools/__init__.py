"""Tool calls and reasoning in chat: what tools demand of the engine, and how replies are parsed."""
