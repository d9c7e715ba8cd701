"""One engine computes a request's prompt, and another its output. The transport between them is a seam."""

from .decode import DecodeSide
from .fingerprint import Fingerprint
from .messages import (
    Answer,
    BlocksWanted,
    CatalogWanted,
    Downlink,
    Offer,
    Peer,
    PeerError,
    Progress,
    Uplink,
)
from .prefill import PrefillSide

__all__ = [
    "Answer",
    "BlocksWanted",
    "CatalogWanted",
    "DecodeSide",
    "Downlink",
    "Fingerprint",
    "Offer",
    "Peer",
    "PeerError",
    "PrefillSide",
    "Progress",
    "Uplink",
]
