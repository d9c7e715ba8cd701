"""Tools: which of them a reply may call, and the forms in which models write calls."""
