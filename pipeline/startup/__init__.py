"""Startup goes from a model's name and the settings to everything that the stages run on."""
