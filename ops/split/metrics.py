"""A prefill server's hand-overs and peers as Prometheus metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...pipeline.handover import Peer, PrefillSide

# Fields of the side's totals, each under its own name.
_COUNTERS = {
    "handovers": "Times that a peer was given a request and its blocks.",
    "handover_seconds": "Time from offering those requests to sending their last blocks.",
    "failovers": "Times that a peer refused a request or was lost with it.",
    "local_decodes": "Requests that went on here for want of a peer.",
    "sent_blocks": "Cache blocks sent to peers.",
    "sent_bytes": "The size of those blocks.",
    "spared_blocks": "Cache blocks that a peer already held.",
}


class HandoverMetrics(Collector):
    def __init__(self, side: PrefillSide, peers: Sequence[Peer]) -> None:
        self._totals = side.totals
        self._peers = peers

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"headrace_{name}", meaning, getattr(self._totals, name))
        up = GaugeMetricFamily("headrace_peer_up", "1 while the peer takes requests.", labels=["peer"])
        load = GaugeMetricFamily("headrace_peer_requests", "The load of a peer that is up.", labels=["peer"])
        for peer in self._peers:
            up.add_metric([peer.name], peer.load is not None)
            if peer.load is not None:
                load.add_metric([peer.name], peer.load)
        yield from (up, load)
