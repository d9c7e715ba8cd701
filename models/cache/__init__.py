"""The cache's groups of layers, and the memory behind them."""
