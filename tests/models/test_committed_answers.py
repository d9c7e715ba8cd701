"""The real model answers on this processor as it did on the one that wrote committed_answers.json.

As a script, it writes that file again.
"""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from support.answers import FORMATS, answers
from support.checkpoints import SMOL

COMMITTED = Path(__file__).with_name("committed_answers.json")
PROMPT = [{"role": "user", "content": "How does a water wheel work?"}]


@pytest.mark.parametrize("format", FORMATS)
async def test_the_real_model_gives_the_committed_answers(format):
    expected = json.loads(COMMITTED.read_text())[format]
    assert await answers(SMOL, format, PROMPT) == expected, "see docs/internals/maintaining.md"


async def write():
    old = json.loads(COMMITTED.read_text()) if COMMITTED.exists() else {}
    new = {format: await answers(SMOL, format, PROMPT) for format in FORMATS}
    for format in old.keys() & new.keys():
        if (
            old[format] != new[format]
            and old[format]["system_fingerprint"] == new[format]["system_fingerprint"]
        ):
            sys.exit(
                f"the answers in {format} have changed and their fingerprint has not. Raise _VERSION in "
                f"models/kernels/native/kernels.py or, if the requests have changed, delete {COMMITTED.name}"
            )
    COMMITTED.write_text(json.dumps(new, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(write())
