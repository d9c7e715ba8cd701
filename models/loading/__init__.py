"""Loading reads a checkpoint's files and fills a model's weights from them."""
