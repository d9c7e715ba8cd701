"""From a request's format and thinking options to the processors that enforce them."""
