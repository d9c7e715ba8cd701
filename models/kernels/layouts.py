"""Each kernel set's cache layout, by the set's name, so that an engine can read the blocks of any peer."""

from .native import layout as native
from .reference import block_layout as reference_layout
from .triton import layout as triton

# From the heads and the cache's item size, each gives the offset in a block of every
# [keys and values, key head, token, dimension]. The dimensions may go on into padding.
BLOCK_LAYOUTS = {"native": native.block_layout, "reference": reference_layout, "triton": triton.block_layout}
