"""Connects the command to Ray: to one of its own on loopback, or to a cluster."""

import ipaddress
import logging
import os
import socket
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray._private.ray_logging import global_worker_stdstream_dispatcher

from ...models.devices.host import usable_cores
from ...pipeline import LoadError
from ...pipeline.telemetry.events import emit
from ..logs.reading import parse
from .loopback import stay_on_loopback, without_api_server

# Only large bodies and catalogs pass through the store, which spills to disk. Ray would take 30% of memory.
_OBJECT_STORE_BYTES = 512 << 20
_CONNECT_SECONDS = 10


def start(cpus: int) -> None:
    """Starts a Ray whose processes end with the calling thread, however that ends."""
    stay_on_loopback()
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve sets off one of Ray's own.
    with without_api_server():
        _connect(
            "local",
            num_cpus=max(cpus, usable_cores()),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
        )


def join(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        # The address is tried here first, since Ray would wait for minutes on a wrong one.
        with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS) as trial:
            if ipaddress.ip_address(trial.getpeername()[0]).is_loopback:
                stay_on_loopback()
        _connect(address)
    except (OSError, ValueError, RuntimeError) as error:
        raise LoadError(f"cannot join the Ray cluster at {address!r}: {error}") from None


def _connect(address: str, **options: Any) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    for name in ("ray", "ray.serve"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.WARNING)
    # Ray warns that it cannot take SIGTERM from this thread, which is as it should be.
    logging.getLogger("ray._private.worker").addFilter(lambda record: "SIGTERM" not in str(record.msg))
    ray.init(address, configure_logging=False, **options)
    # Ray's own handler prints the lines with a prefix and drops those that look alike.
    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
    global_worker_stdstream_dispatcher.add_handler("headrace", _log_output)
    # The command is the HTTP server. A Serve that already runs keeps its own options.
    serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
    emit(logging.INFO, "ray.connected", address=ray.get_runtime_context().gcs_address)


def _log_output(batch: Mapping[str, Any]) -> None:
    """Logs what Ray's processes write. A replica's events go on as they are."""
    if batch["pid"] == "autoscaler":  # It sends its whole log, with a status table every few seconds.
        return
    text = []
    for record in map(parse, (line.encode() for line in batch["lines"])):
        if isinstance(record, str):
            text.append(record)
        else:
            fields = dict(record)
            level = logging.getLevelNamesMapping().get(str(fields.pop("level")).upper(), logging.WARNING)
            emit(level, fields.pop("event"), **fields)
    # Ray marks a process's role with lines of the form ":name:value".
    if output := "\n".join(line for line in text if not line.startswith(":")).strip():
        emit(logging.WARNING, "ray.output", source=batch.get("actor_name") or batch["pid"], text=output)
