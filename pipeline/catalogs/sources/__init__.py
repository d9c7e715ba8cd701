"""Where a catalog's items come from: files, lists and arrays. Tokenizing them is the builder's job."""
