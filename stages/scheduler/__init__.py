"""The first stage plans each step. It alone owns the requests' state and the cache's blocks."""
