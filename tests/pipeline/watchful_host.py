"""An application that runs an engine on the given checkpoint, and prints whatever that changed."""

import asyncio
import gc
import logging
import random
import signal
import sys
import threading

import numpy as np
import psutil
import torch

SPAWNING = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec"}


def threads_of_a_new_thread():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return counts


def state():
    return {
        "children": psutil.Process().children(),
        "signal handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "seeds": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch's modes": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        "torch's threads": (torch.get_num_threads(), threads_of_a_new_thread()),
        "logging": (list(logging.root.handlers), logging.root.level, logging.getLoggerClass()),
        "interpreter": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()),
        "web frameworks": {"fastapi", "starlette", "uvicorn"} & set(sys.modules),
    }


async def main(folder):
    torch.set_num_threads(3)
    before = state()
    sys.addaudithook(lambda event, arguments: event in SPAWNING and print(event, arguments))

    from headrace.pipeline import Engine

    async with Engine.open(folder, kv_cache_tokens=256) as engine:
        await engine.generate([{"role": "user", "content": "Hi"}], max_new_tokens=4, repetition_penalty=2)
        during = state()
    for now in (during, state()):
        for name in before:
            if now[name] != before[name]:
                print(name, "changed")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
