"""Several processes' metrics as one page."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


@dataclass(frozen=True, slots=True)
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def merged(pages: Mapping[str, bytes]) -> bytes:
    """Each sample gets its page's key as the label `replica`."""
    families: dict[str, Metric] = {}
    for replica, page in pages.items():
        for each in text_string_to_metric_families(page.decode()):
            family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for sample in each.samples:
                family.add_sample(sample.name, {"replica": replica} | sample.labels, sample.value)
    return generate_latest(_Families(families.values()))
