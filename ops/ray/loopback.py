"""Keeps Ray from using more of the network than it has to.

Ray has no setting for two of these things, which is one reason that its version is pinned.
"""

import os
from contextlib import AbstractContextManager
from unittest.mock import patch

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica


def stay_on_loopback() -> None:
    """Ray would find this machine's address by a socket towards 8.8.8.8, and then listen on all of them."""
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False  # This process has read the variable already.


def without_api_server() -> AbstractContextManager[object]:
    """Ray starts that server even without dashboard and usage reports, and it probes clouds' metadata."""
    return patch.object(Node, "start_api_server", lambda *_, **__: None)


def listen_on_node_address() -> None:
    """Call this in a deployment's constructor, or Serve then opens a gRPC port on every interface."""
    host = ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, address)
