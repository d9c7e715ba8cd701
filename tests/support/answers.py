"""A model's exact answers to a few requests, as JSON, whose floats keep every bit.

As a script, it takes JSON that lists formats for each folder, and prints their answers. It imports nothing
from the tests, and so starts as quickly as an engine.
"""

import asyncio
import json
import sys

import torch

from headrace.pipeline import Engine

FORMATS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float32": {"dtype": "float32"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "int4": {"dtype": "bfloat16", "quantize": "int4"},
    "bfloat16 without fixed point": {"dtype": "bfloat16", "fixed_point": False},
    "int8 without fixed point": {"dtype": "bfloat16", "quantize": "int8", "fixed_point": False},
    "int8 cache": {"dtype": "bfloat16", "cache_dtype": "int8"},
}
REQUESTS = {
    "greedy": {"temperature": 0, "prompt_logprobs": True},
    "sampled": {"seed": 1, "temperature": 1.3, "top_p": 0.9, "repetition_penalty": 1.1},
    "filtered": {"seed": 2, "temperature": 1.7, "top_k": 40, "min_p": 0.02, "logprobs_mode": "processed"},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.7},
}
# It passes the end of attention's first segment, and of the delta rule's first snapshot.
BYTES = [index * index % 251 for index in range(140)]


async def answers(model, format, prompt=BYTES, **settings):
    sizes = {"kv_cache_tokens": 2048, "max_step_tokens": 160, "max_step_rows": 8}
    common = {"max_new_tokens": 6, "ignore_eos": True}
    async with Engine.open(model, kernels="native", **FORMATS[format], **sizes, **settings) as engine:
        assert settings.get("instruction_level") in (None, engine.info.instruction_level)
        results = await asyncio.gather(
            *(engine.generate(prompt, **common, **own) for own in REQUESTS.values())
        )
    found = {"system_fingerprint": results[0].system_fingerprint}
    for name, result in zip(REQUESTS, results, strict=True):
        if result.prompt_logprobs:
            found[f"{name}: prompt_logprobs"] = result.prompt_logprobs
        for sequence in result.sequences:
            for field in ("token_ids", "logprobs", "score"):
                if (value := getattr(sequence, field)) is not None:
                    found[f"{name} {sequence.index}: {field}"] = value
    return found


async def main(formats):
    found = {
        folder: {format: await answers(folder, format, threads=1) for format in own}
        for folder, own in formats.items()
    }
    print(json.dumps({"torch": torch.backends.cpu.get_cpu_capability(), "answers": found}))


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
