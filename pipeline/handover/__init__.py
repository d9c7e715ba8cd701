"""One engine computes a request's prompt, and another its output. The transport between them is a seam."""
