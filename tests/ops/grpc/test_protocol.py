"""The proto against its stubs, and against the Python API."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace.ops.grpc.codec.options import decode_options, encode_options
from headrace.ops.grpc.v1 import generation_pb2 as pb
from headrace.pipeline import GenerationConfig, InputEmbedding, Item, Result, Sequence, Update, Usage

ROOT = Path(__file__).parents[3]


def test_the_stubs_are_what_make_proto_writes(tmp_path):
    def stubs(root):
        return {
            path.relative_to(root): path.read_text()
            for path in root.glob("ops/**/*_pb2.py*")
            if path.suffix != ".pyc"
        }

    command = [
        "make",
        "--old-file=dev",
        "proto",
        f"STUBS={tmp_path}",
        f"BIN={Path(sys.executable).parent}",
    ]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert stubs(tmp_path) == stubs(ROOT) != {}, "run `make proto`"


def test_every_option_that_is_data_is_in_the_proto():
    assert set(pb.Options.DESCRIPTOR.fields_by_name) == GenerationConfig.model_fields.keys() - {
        "logits_processors"
    }


@pytest.mark.parametrize(
    ("kind", "message"),
    [(Result, pb.Result), (Sequence, pb.Sequence), (Update, pb.Sequence), (Usage, pb.Usage), (Item, pb.Item)],
)
def test_every_field_of_a_result_is_in_the_proto(kind, message):
    grouped = dict.fromkeys(("prompt_logprobs", "prompt_top_logprobs"), "prompt_scores")
    names = {grouped.get(field.name, field.name) for field in dataclasses.fields(kind)}
    assert set(message.DESCRIPTOR.fields_by_name) == names


@pytest.mark.parametrize(
    "given",
    [{}, {"temperature": 0.0, "top_k": 0, "seed": 0, "skip_special_tokens": False, "early_stopping": False}],
)
def test_a_zero_is_given_and_an_absent_option_is_not(given):
    """Or the checkpoint's defaults would apply in the wrong cases."""
    data = encode_options(GenerationConfig(**given)).SerializeToString()
    assert decode_options(pb.Options.FromString(data)).given() == given


@pytest.mark.parametrize(
    ("vectors", "width"),
    [
        (torch.tensor([0.1, -0.0, 1e-7, 6e4], dtype=torch.float16), 2),
        (torch.tensor([0.1, -0.0, 1e-39, 3e38], dtype=torch.bfloat16), 2),
        (torch.tensor([0.1, -0.0, 1e-44, 3e38], dtype=torch.float32), 4),
    ],
)
def test_vectors_keep_their_bits_and_their_size(vectors, width):
    span = InputEmbedding(0, vectors)
    options = encode_options(GenerationConfig(input_embeddings=[span]))
    (arrived,) = decode_options(options).input_embeddings
    assert len(options.input_embeddings[0].vectors.data) == 4 * width
    assert np.array_equal(arrived.vectors.view(np.uint32), span.vectors.view(np.uint32))
