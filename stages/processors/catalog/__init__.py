"""Outputs that consist of whole items: the sets of items, and the constraint that keeps to one."""
