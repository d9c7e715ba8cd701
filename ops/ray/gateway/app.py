"""The gateway's ASGI app: the plain server's keys and probes, with the metrics of every replica."""

import asyncio

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ...http.middleware import AccessMiddleware
from ...server.access import AccessControl
from ..arguments import RayArguments
from .lifecycle import GatewayLifecycle


class GatewayApp(AccessMiddleware):
    _lifecycle: GatewayLifecycle

    def __init__(self, arguments: RayArguments, lifecycle: GatewayLifecycle, *, behind_proxy: bool) -> None:
        keys = {"api_key": arguments.api_key, "admin_key": arguments.admin_key}
        access = AccessControl(lifecycle, log_content=arguments.log_content, **keys)
        super().__init__(access, behind_proxy=behind_proxy)

    async def scrape(self) -> bytes:
        pages = await self._lifecycle.replica_metrics()
        return await asyncio.to_thread(generate_latest, _Merged({"gateway": await super().scrape()} | pages))


class _Merged(Collector):
    """Joins several processes' pages. Each sample gets its page's key as the label `replica`."""

    def __init__(self, pages: dict[str, bytes]) -> None:
        self._pages = pages

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for replica, page in self._pages.items():
            for each in text_string_to_metric_families(page.decode()):
                family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
                for sample in each.samples:
                    family.add_sample(sample.name, {"replica": replica} | sample.labels, sample.value)
        return list(families.values())
