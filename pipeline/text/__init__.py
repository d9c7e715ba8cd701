"""A checkpoint's text: its tokenizer, its chat template and its markup."""
