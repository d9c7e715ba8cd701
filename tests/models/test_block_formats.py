"""The block formats against a plain statement of their layout, one weight at a time."""

import numpy as np
import pytest
import torch

from headrace.models.quantization.bit_planes import pack_codes, unpack_codes
from headrace.models.quantization.blocks import LEVELS, Blocks
from support.blocks import DEPTH, FORMATS, random_encoded


def code_at(row, bits, index):
    """Reads one code from a row of bytes."""
    block, i = row[index // 32 * 4 * bits :], index % 32
    if bits == 8:
        return block[i]
    low = block[i % 16] >> 4 * (i // 16) & 15
    if bits == 5:
        return low + 16 * (block[16 + i % 4] >> i // 4 & 1)
    if bits == 6:
        return low + 16 * (block[16 + i % 8] >> 2 * (i // 8) & 3)
    return low


def level_of(code, format):
    if format.coding == "e4m3":
        sign, exponent, fraction = (-1) ** (code >> 7), code >> 3 & 15, (code & 7) / 8
        return sign * ((1 + fraction) * 2.0 ** (exponent - 7) if exponent else fraction * 2.0**-6)
    if format.coding == "e2m1":
        sign, exponent, fraction = (-1) ** (code >> 3), code >> 1 & 3, (code & 1) / 2
        return 2 * sign * ((1 + fraction) * 2 ** (exponent - 1) if exponent else fraction)
    if format.coding == "iq4":
        return LEVELS["iq4"][code]
    return code - 2 ** (format.bits - 1) if format.coding == "centred" else code


def weight_at(row, format, index):
    def factor(name):
        if name not in row:
            return 0
        value = row[name][index // format.group]
        value = 2.0 ** (value - 128) if format.scale_dtype == torch.uint8 else value
        return value * row[f"sub{name}"][index // format.subgroup] if format.subgroup else value

    zero = row["zeros"][index // format.group] if "zeros" in row else 0
    level = level_of(code_at(row["values"], format.bits, index), format) - zero
    return factor("scales") * level + factor("offsets")


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_codes_lie_in_bit_planes(bits):
    codes = np.random.default_rng(0).integers(1 << bits, size=(3, 96), dtype=np.uint8)
    packed = pack_codes(codes, bits)
    assert packed.shape == (3, 12 * bits)
    assert [[code_at(row, bits, index) for index in range(96)] for row in packed.tolist()] == codes.tolist()
    assert unpack_codes(torch.from_numpy(packed), bits).tolist() == codes.tolist()


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_decoded_weights_follow_the_formula(format):
    encoded = random_encoded(format, 4, DEPTH)
    rows = [{name: tensor[row].tolist() for name, tensor in encoded.items()} for row in range(4)]
    expected = torch.tensor([[weight_at(row, format, index) for index in range(DEPTH)] for row in rows])
    # Only a sum with an offset can be rounded twice.
    tolerance = 2**-23 * float(expected.abs().max()) if format.coding == "offset" else 0
    torch.testing.assert_close(format.decode(encoded), expected, rtol=0, atol=tolerance)
    assert 1 / 32 < expected.std() < 1 / 4


def test_every_exponent_is_a_power_of_two():
    format = FORMATS["MXFP4"]
    ones = torch.from_numpy(pack_codes(np.ones((256, 32), np.uint8), 4))
    decoded = format.decode({"values": ones, "scales": torch.arange(256).to(torch.uint8)[:, None]})
    assert decoded[:, 0].tolist() == [2.0 ** (exponent - 128) for exponent in range(256)]


@pytest.mark.parametrize(
    "fields",
    [{"bits": 3}, {"coding": "e4m3"}, {"scale_dtype": torch.float64}, {"group": 48}, {"subgroup": 8}],
    ids=str,
)
def test_a_format_that_no_kernel_reads_cannot_be_made(fields):
    with pytest.raises(ValueError, match="Blocks"):
        Blocks(**{"bits": 4, "group": 32} | fields)
