"""The one thread on which an engine does all its tensor work."""

from concurrent.futures import ThreadPoolExecutor

import torch


def start_compute_thread(torch_threads: int) -> ThreadPoolExecutor:
    """Blocks until the thread is up. Torch operations on it use `torch_threads` cores."""

    def configure() -> None:
        torch.set_grad_enabled(False)
        torch.get_num_threads()  # A thread adopts the process's count on first use, over its own.
        torch.set_num_threads(torch_threads)

    executor = ThreadPoolExecutor(1, thread_name_prefix="headrace-compute")
    hosts_threads = torch.get_num_threads()
    executor.submit(configure).result()
    # Setting the count also changed what new threads start with, and that belongs to the host.
    torch.set_num_threads(hosts_threads)
    return executor
