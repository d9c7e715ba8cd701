"""Each scheme's weights are repacked exactly, into the smallest format that holds them."""

import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized import pack_to_int32, unpack_from_int32
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from headrace.models.architectures import ARCHITECTURES, COMPOSITES
from headrace.models.loading.opening import open_checkpoint
from headrace.models.loading.schemes import coded, find_scheme
from headrace.models.loading.schemes.tensors import SchemeTensors
from headrace.models.quantization.blocks import Blocks
from headrace.models.quantization.int8 import Int8
from support.checkpoints import save
from support.schemes import awq, block_sized, compressed, fp8, gptq, write

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"  # They take 128 and 192 inputs.
DYNAMIC = {"num_bits": 8, "strategy": "token", "dynamic": True}
STATIC = {"num_bits": 8, "strategy": "tensor"}


def integers(bits, strategy, activations=None, **options):
    return {"weights": {"num_bits": bits, "strategy": strategy, **options}, "input_activations": activations}


def floats(strategy, activations=DYNAMIC, **options):
    return integers(8, strategy, activations and activations | {"type": "float"}, type="float", **options)


def blocks(bits, group, coding="centred", scale_dtype=torch.float16, **options):
    return Blocks(bits=bits, group=group, coding=coding, scale_dtype=scale_dtype, **options)


W4A16 = integers(4, "group", group_size=64)
F32, BF16 = torch.float32, torch.bfloat16
# Each has a writer, the scheme's name and the format of a layer with 192 inputs.
CASES = {
    "awq": (awq(), "awq", blocks(4, 64, "zero_point")),
    "awq-short-last-group": (awq(128), "awq", blocks(4, 128, "zero_point")),
    "awq-symmetric-channels": (awq(-1, zero_point=False), "awq", blocks(4, 192)),
    "gptq": (gptq(), "gptq", blocks(4, 32)),
    "gptq-asymmetric": (gptq(sym=False), "gptq", blocks(4, 32, "zero_point")),
    "gptq-v2": (gptq(sym=False, checkpoint_format="gptq_v2"), "gptq", blocks(4, 32, "zero_point")),
    "gptq-v2-symmetric": (gptq(checkpoint_format="gptq_v2"), "gptq", blocks(4, 32)),
    "gptq-2": (gptq(bits=2), "gptq", blocks(4, 32)),
    "gptq-2-asymmetric": (gptq(bits=2, sym=False), "gptq", blocks(4, 32, "zero_point")),
    "gptq-3": (gptq(bits=3, desc_act=True), "gptq", blocks(4, 32, reordered=True)),
    "gptq-3-asymmetric": (gptq(bits=3, sym=False), "gptq", blocks(4, 32, "zero_point")),
    "gptq-8": (gptq(bits=8), "gptq", blocks(8, 32)),
    "gptq-8-asymmetric": (gptq(bits=8, sym=False, group_size=-1), "gptq", blocks(8, 192, "zero_point")),
    "gptq-8-channels": (gptq(bits=8, group_size=-1), "gptq", Int8()),
    "gptq-channels-in-order": (gptq(group_size=-1, desc_act=True), "gptq", blocks(4, 192)),
    "gptq-reordered-short-last-group": (
        gptq(group_size=128, sym=False, desc_act=True),
        "gptq",
        blocks(4, 128, "zero_point", reordered=True),
    ),
    "gptq-static-groups": (
        gptq(desc_act=True, arrange=lambda layer, groups: groups.sort().values),
        "gptq",
        blocks(4, 32),
    ),
    "fp8-blocks": (fp8(), "fp8", blocks(8, 64, "e4m3", F32)),
    "fp8-short-blocks": (fp8((128, 128), scale_dtype=BF16), "fp8", blocks(8, 128, "e4m3", BF16)),
    "fp8-exponents": (fp8(scale_dtype=torch.float8_e8m0fnu), "fp8", blocks(8, 64, "e4m3", F32)),
    "fp8-tensor": (fp8(None, "weight_scale"), "fp8", blocks(8, 192, "e4m3", F32)),
    "w4a16": (compressed(W4A16, scale_dtype=BF16), "W4A16", blocks(4, 64, scale_dtype=BF16)),
    "w4a16-asymmetric": (
        compressed(integers(4, "group", group_size=32, symmetric=False, actorder="weight")),
        "W4A16",
        blocks(4, 32, "zero_point", F32),
    ),
    "w4a16-channels": (compressed(integers(4, "channel")), "W4A16", blocks(4, 192, scale_dtype=F32)),
    "w4a8": (compressed(W4A16 | {"input_activations": DYNAMIC}), "W4A8", blocks(4, 64, scale_dtype=F32)),
    "w4a8-unpacked": (
        compressed(W4A16 | {"format": "naive-quantized"}),
        "W4A16",
        blocks(4, 64, scale_dtype=F32),
    ),
    "w3a16": (
        compressed(integers(3, "channel", symmetric=False)),
        "W3A16",
        blocks(4, 192, "zero_point", F32),
    ),
    "w8a16": (compressed(integers(8, "group", group_size=64)), "W8A16", blocks(8, 64, scale_dtype=F32)),
    "w8a16-channels": (compressed(integers(8, "channel"), scale_dtype=BF16), "W8A16", Int8()),
    "w8a16-asymmetric": (
        compressed(integers(8, "channel", symmetric=False)),
        "W8A16",
        blocks(8, 192, "zero_point", F32),
    ),
    "w8a8": (compressed(integers(8, "channel", DYNAMIC)), "W8A8", Int8()),
    "w8a8-static-tensor": (compressed(integers(8, "tensor", STATIC | {"symmetric": False})), "W8A8", Int8()),
    "w8a8-asymmetric": (
        compressed(integers(8, "channel", DYNAMIC, symmetric=False)),
        "W8A8",
        blocks(8, 192, "zero_point", F32),
    ),
    "float-tensor": (compressed(floats("tensor", STATIC)), "FP8", blocks(8, 192, "e4m3", F32)),
    "float-channels": (compressed(floats("channel"), scale_dtype=BF16), "FP8", blocks(8, 192, "e4m3", BF16)),
    "float-blocks": (
        compressed(floats("block", None, block_structure=[128, 64])),
        "FP8",
        blocks(8, 64, "e4m3", F32),
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(block_sized(num_hidden_layers=1), tmp_path_factory.mktemp("llama"), tokenizer=False)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """These layers would otherwise be repacked in one piece."""
    monkeypatch.setattr(coded, "_PIECE", 96 * 128)


@pytest.mark.parametrize(("writer", "name", "format"), CASES.values(), ids=CASES)
def test_weights_are_repacked_exactly(tmp_path, llama, writer, name, format):
    written = write(tmp_path, writer, llama)
    formats = written.formats()
    assert (len(formats), formats[f"{DOWN}.weight"]) == (7, format)
    found = open_checkpoint(str(written.folder), ARCHITECTURES, COMPOSITES).quantization
    assert found == (name if name.islower() else f"compressed-tensors {name}")


def one_layer(options, **parts):
    scheme = find_scheme({"quantization_config": options}, {})
    return SchemeTensors({f"layer.{part}": each for part, each in parts.items()}, scheme, str)["layer.weight"]


def test_awq_words_hold_even_channels_and_then_odd_ones():
    weight = one_layer(
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        qweight=torch.full((32, 1), 0x75316420, dtype=torch.int32),
        qzeros=torch.tensor([[0x00010000]], dtype=torch.int32),
        scales=torch.ones(1, 8),
    )
    assert weight.decode()[:, 0].tolist() == [0, 1 - 1, 2, 3, 4, 5, 6, 7]


def test_gptq_words_hold_inputs_in_order_and_zero_points_less_one():
    weight = one_layer(
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True},
        qweight=torch.full((4, 8), 0x76543210, dtype=torch.int32),
        qzeros=torch.tensor([[0x77777777]], dtype=torch.int32),
        scales=torch.ones(1, 8),
    )
    assert weight.decode()[0].tolist() == [code - 8 for code in range(8)] * 4


def test_fp8_blocks_equal_those_of_transformers():
    class Quantizer:
        quantization_config = FineGrainedFP8Config(weight_block_size=(64, 32))

    saved = Fp8Quantize(Quantizer).convert({"layer.weight": torch.randn(192, 128)})
    parts = {name.removeprefix("layer."): tensor for name, tensor in saved.items()}
    (expected,) = Fp8Dequantize(Quantizer).convert(parts, full_layer_name="layer.weight").values()
    options = json.loads(Quantizer.quantization_config.to_json_string(use_diff=False))
    assert torch.equal(one_layer(options, **parts).decode(), expected)


def test_each_config_group_has_its_own_layers(tmp_path, llama):
    groups = [
        W4A16,
        integers(8, "channel") | {"targets": ["re:.*mlp.*", "Embedding"]},
        floats("channel") | {"targets": [DOWN]},
    ]
    written = write(tmp_path, compressed(*groups, ignore=["re:.*k_proj"]), llama)
    formats = {name.split(".")[-2]: format for name, format in written.formats().items()}
    assert formats == {
        **dict.fromkeys(["q_proj", "v_proj", "o_proj", "lm_head"], blocks(4, 64, scale_dtype=F32)),
        **dict.fromkeys(["gate_proj", "up_proj", "embed_tokens"], Int8()),
        "down_proj": blocks(8, 192, "e4m3", F32),
    }


def test_compressed_tensors_in_activation_order(tmp_path, llama):
    """Only its earlier releases write this, so a layer's inputs are shuffled here after it is quantised."""
    shuffle = torch.randperm(192, generator=torch.Generator().manual_seed(0))

    def writer(tensors):
        quantized, restored, options = compressed(W4A16)(tensors)
        options["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        for layer in [name.removesuffix(".weight_shape") for name in quantized if "_shape" in name]:
            quantized[f"{layer}.weight_g_idx"] = torch.full((quantized[f"{layer}.weight_shape"][1],), -1)
        codes = unpack_from_int32(quantized[f"{DOWN}.weight_packed"], 4, (128, 192))
        quantized[f"{DOWN}.weight_packed"] = pack_to_int32(codes[:, shuffle], 4)
        quantized[f"{DOWN}.weight_g_idx"] = (shuffle // 64).int()
        restored[f"{DOWN}.weight"] = restored[f"{DOWN}.weight"][:, shuffle]
        return quantized, restored, options

    formats = write(tmp_path, writer, llama).formats()
    assert [name for name, format in formats.items() if format.reordered] == [f"{DOWN}.weight"]


def finer_down(layer):
    return {"bits": 8, "group_size": 64, "sym": False} if layer == DOWN else {}


def test_gptq_layers_may_have_options_of_their_own(tmp_path, llama):
    dynamic = {"-:.*k_proj": {}, r"+:.*\.down": finer_down(DOWN), ".*down_proj": {"bits": 2}}
    formats = write(tmp_path, gptq("[^k]_proj$", own=finer_down, dynamic=dynamic), llama).formats()
    assert (formats[f"{UP}.weight"], formats[f"{DOWN}.weight"]) == (
        blocks(4, 32),
        blocks(8, 64, "zero_point"),
    )


@pytest.mark.parametrize(
    ("writer", "packing", "extra_config"),
    [
        (gptq(own=finer_down), "auto_round:auto_gptq", {DOWN: finer_down(DOWN), "lm_head": {"bits": 16}}),
        (gptq(own=finer_down, checkpoint_format="gptq_v2"), "auto_round", {".*down.*": finer_down(DOWN)}),
        (awq(), "auto_round:auto_awq", None),
    ],
)
def test_auto_round_uses_the_same_packings(tmp_path, llama, writer, packing, extra_config):
    written = write(tmp_path, writer, llama)
    written.edit_options(quant_method="auto-round", packing_format=packing, extra_config=extra_config)
    assert len(written.formats()) == 7


@pytest.mark.parametrize(
    ("writer", "file", "options"),
    [
        (gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.01}),
        (awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_an_older_checkpoint_has_its_options_in_another_file(tmp_path, llama, writer, file, options):
    written = write(tmp_path, writer, llama)
    written.edit_config(lambda config: config.pop("quantization_config"))
    written.edit_tensors(lambda tensors: tensors.pop(f"{DOWN}.g_idx", None))
    (written.folder / file).write_text(json.dumps(options))
    assert len(written.formats()) == 7


@pytest.mark.parametrize("writer", [fp8(), compressed(floats("tensor", STATIC))])
def test_scales_of_the_cache_are_dropped(tmp_path, llama, writer):
    written = write(tmp_path, writer, llama)
    scales = {f"model.layers.0.self_attn.{each}_scale": torch.ones(1) for each in "kv"}
    written.edit_tensors(lambda tensors: tensors.update(scales))
    assert len(written.formats()) == 7


def unevenly(layer, groups):
    return groups.index_fill(0, torch.tensor([0]), 1) if layer == DOWN else groups


@pytest.mark.parametrize(
    ("writer", "count", "reason"),
    [
        (gptq(group_size=16, desc_act=True, bits=3), 7, "groups of 16"),
        (gptq(sym=False, arrange=unevenly), 1, "differ in size"),
        (awq(48), 7, "groups of 48"),
        (fp8((16, 16)), 7, "groups of 16"),
    ],
)
def test_a_layer_that_no_format_holds_is_decoded(tmp_path, llama, writer, count, reason):
    written = write(tmp_path, writer, llama)
    with pytest.warns(RuntimeWarning, match=f"{count} of 7 quantised layers.*down_proj.*{reason}") as caught:
        assert len(written.formats()) == 7 - count
    assert len(caught) == 1


def test_sizes_need_not_fill_their_words(tmp_path, tiny):
    written = write(tmp_path, compressed(integers(4, "channel", symmetric=False)), tiny)
    with pytest.warns(RuntimeWarning, match="100 inputs"):
        assert not written.formats()
