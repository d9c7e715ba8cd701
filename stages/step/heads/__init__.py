"""Heads turn the last layer's results into a step's output: samples, scores or hidden states."""
