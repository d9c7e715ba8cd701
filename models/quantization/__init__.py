"""The formats in which a matrix can be stored."""
