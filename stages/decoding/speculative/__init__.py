"""Speculative decoding: drafters guess a sequence's next tokens, and one row of the model checks them all.

A draft is accepted exactly when the model draws the same token, so no drafter can change a result.
"""
