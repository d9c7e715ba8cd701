"""Every architecture has the same bits at every level, whatever instructions the host's libraries use."""

import json
import subprocess
import sys

import pytest

import support.answers
from headrace.models.architectures import ARCHITECTURES
from headrace.models.kernels.native import supported_levels
from support.answers import FORMATS, answers
from support.checkpoints import random_model, save
from support.instructions import ENVIRONMENTS

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
OVERRIDES = {
    # Its last product is longer than one stretch of fixed point.
    "llama": {"tie_word_embeddings": True, "intermediate_size": 300},
    # Only widths of whole blocks take 4 bits.
    "mistral": {"sliding_window": 21, "hidden_size": 96, "intermediate_size": 288},
    "qwen3_moe": {"hidden_size": 96, "moe_intermediate_size": 64},
    "gpt2": {"n_embd": 96},
    "qwen2": {"rope_parameters": _YARN},
    "qwen3": {"head_dim": 70},
    "glm4_moe": {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
}
# These run the kernels in every way that the architectures do, so one format is enough for the others.
_IN_EVERY_FORMAT = {*OVERRIDES, "gemma3_text", "qwen3_5_text"}
CASES = {name: list(FORMATS) if name in _IN_EVERY_FORMAT else ["bfloat16"] for name in ARCHITECTURES}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Both processes read these files, since torch's random numbers depend on its instructions."""
    return {
        name: str(
            save(
                random_model(name, **OVERRIDES.get(name, {})), tmp_path_factory.mktemp(name), tokenizer=False
            )
        )
        for name in ARCHITECTURES
    }


@pytest.fixture(scope="module")
def at_the_lowest(folders):
    """The answers with torch, numpy and libm at their lowest. This process has them at their highest."""
    formats = {folders[name]: own for name, own in CASES.items()}
    command = [sys.executable, "-P", support.answers.__file__, json.dumps(formats)]
    output = subprocess.check_output(command, env=ENVIRONMENTS["lowest"])
    report = json.loads(output.splitlines()[-1])
    assert report["torch"] in ("DEFAULT", "NO AVX")
    return report["answers"]


@pytest.mark.parametrize(("architecture", "format"), [(name, each) for name in CASES for each in CASES[name]])
async def test_every_level_has_the_same_bits(folders, at_the_lowest, architecture, format):
    folder = folders[architecture]
    for level in supported_levels():
        found = await answers(folder, format, instruction_level=level, threads=1)
        assert found == at_the_lowest[folder][format], level
