"""A prefill server's hand-overs and peers as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from ...pipeline.handover.prefill import PrefillSide
from ..server.metrics import field_counters, gauges

# These keys are fields of the side's totals, and give the metrics their names.
_COUNTERS = {
    "handovers": "Times that a peer was given a request and its blocks.",
    "handover_seconds": "Time from offering those requests to sending their last blocks.",
    "failovers": "Times that a peer refused a request or was lost with it.",
    "local_decodes": "Requests that went on here for want of a peer.",
    "sent_blocks": "Cache blocks sent to peers.",
    "sent_bytes": "The size of those blocks.",
    "spared_blocks": "Cache blocks that a peer already held.",
}


def handover_metrics(side: PrefillSide) -> Iterator[Metric]:
    yield from field_counters(side.totals, _COUNTERS)
    loads = {peer.name: peer.load for peer in side.peers if peer.load is not None}
    up = {peer.name: peer.name in loads for peer in side.peers}
    yield gauges("peer_up", "1 while the peer takes requests.", "peer", up)
    yield gauges("peer_requests", "The load of a peer that is up.", "peer", loads)
