"""The cache: its groups of layers, their memory, and the copying of blocks between engines."""
