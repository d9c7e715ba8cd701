"""The block formats that checkpoints use, and random weights and inputs for them."""

from dataclasses import replace

import torch

from headrace.models.quantization.bit_planes import BLOCK, pack_codes
from headrace.models.quantization.blocks import Blocks

DEPTH = 768  # The names below are true at this depth, but every format takes any multiple of 32.
FORMATS = {
    "Q4_0": Blocks(bits=4, group=32),
    "Q4_1": Blocks(bits=4, group=32, coding="offset"),
    "Q5_0": Blocks(bits=5, group=32),
    "Q5_1": Blocks(bits=5, group=32, coding="offset"),
    "Q8_0": Blocks(bits=8, group=32),
    "Q2_K": Blocks(bits=4, group=256, coding="offset", subgroup=16),
    "Q3_K": Blocks(bits=4, group=256, subgroup=16),
    "Q4_K": Blocks(bits=4, group=256, coding="offset", subgroup=32),
    "Q5_K": Blocks(bits=5, group=256, coding="offset", subgroup=32),
    "Q6_K": Blocks(bits=6, group=256, subgroup=16),
    "IQ4_NL": Blocks(bits=4, group=32, coding="iq4"),
    "IQ4_XS": Blocks(bits=4, group=256, coding="iq4", subgroup=32),
    "MXFP4": Blocks(bits=4, group=32, coding="e2m1", scale_dtype=torch.uint8),
    "zero_point_4": Blocks(bits=4, group=128, coding="zero_point"),
    "zero_point_8": Blocks(bits=8, group=128, coding="zero_point"),
    "bfloat16_scales": Blocks(bits=4, group=64, scale_dtype=torch.bfloat16),
    "one_group": Blocks(bits=8, group=DEPTH, scale_dtype=torch.float32),
    "short_last_group": Blocks(bits=4, group=160, coding="zero_point"),
    "e4m3": Blocks(bits=8, group=128, coding="e4m3", scale_dtype=torch.float32),
    "reordered": Blocks(bits=4, group=128, coding="zero_point", reordered=True),
}
_WEIGHT_SIZE = 1 / 16
# The rest have the whole range of int8, as Q6_K does.
_SUBSCALE_RANGES = {"offset": (0, 64), "iq4": (-32, 32)}
_TYPICAL_LEVELS = {"iq4": 64, "e2m1": 6, "e4m3": 100}


def random_encoded(format, columns, depth, seed=0):
    """Every code occurs but e4m3's NaNs, and scales have both signs where their dtype does."""
    generator = torch.Generator().manual_seed(seed)
    encoded = format.empty(columns, depth, torch.device("cpu"))
    codes = torch.randint(1 << format.bits, (columns, depth), generator=generator, dtype=torch.uint8)
    if format.coding == "e4m3":
        codes[codes & 0x7F == 0x7F] -= 1
    encoded["values"].copy_(torch.from_numpy(pack_codes(codes.numpy(), format.bits)))

    level = _TYPICAL_LEVELS.get(format.coding, (1 << format.bits) / 3)
    low, high = _SUBSCALE_RANGES.get(format.coding, (-128, 128)) if format.subgroup else (0, 2)
    sizes = (
        _WEIGHT_SIZE
        / (level * high / 2)
        * 2 ** torch.empty(2, *encoded["scales"].shape).uniform_(-1, 1, generator=generator)
    )
    signs = torch.randint(2, sizes.shape[1:], generator=generator) * 2 - 1
    if format.scale_dtype == torch.uint8:
        encoded["scales"].copy_(sizes[0].log2().round() + 128)
    else:
        encoded["scales"].copy_(signs * sizes[0])
    if "offsets" in encoded:
        encoded["offsets"].copy_(-signs * sizes[1] * (1 << format.bits - 1))
    if "zeros" in encoded:
        # GPTQ stores a zero point less one, so it reaches one past the codes.
        encoded["zeros"].random_(min(256, (1 << format.bits) + 1), generator=generator)
    for name in sorted(encoded.keys() & {"subscales", "suboffsets"}):
        encoded[name].random_(low, high, generator=generator)
    return encoded


def random_matrices(bench, format, count, columns, depth, seed=0, **fields):
    """Returns filled matrices, and the [count, columns, depth] weights that they multiply inputs by."""
    generator = torch.Generator().manual_seed(seed)
    orders = torch.stack([torch.randperm(depth, generator=generator) for _ in range(count)])
    stored_orders = bench.put(orders, torch.int32) if format.reordered else [None] * count
    matrices, weights = [], []
    for index, empty in enumerate(bench.kernels.new_matrices(format, columns, depth, count)):
        matrices.append(replace(empty, order=stored_orders[index], **fields))
        encoded = random_encoded(format, columns, depth, seed=1000 * seed + index)
        bench.kernels.fill(matrices[-1], encoded)
        weight = format.decode(encoded)
        weights.append(weight[:, orders[index].argsort()] if format.reordered else weight)
    return tuple(matrices), torch.stack(weights)


def random_matrix(bench, format, columns, depth, seed=0, bias=None, **fields):
    """Returns a filled matrix, and the [columns, depth] weight that it multiplies inputs by."""
    (matrix,), (weight,) = random_matrices(
        bench, format, 1, columns, depth, seed, bias=bench.put(bias), **fields
    )
    return matrix, weight


def exact_inputs(rows, depth, seed=0, order=None):
    """Inputs that 8 bits hold exactly with a scale for each 16 or 32, once they are in a matrix's order."""
    generator = torch.Generator().manual_seed(seed)
    blocks, half = (rows, depth // BLOCK), BLOCK // 2
    levels = torch.randint(-127, 128, (*blocks, 2, half), generator=generator)
    largest = torch.randint(2, (*blocks, 2, 1), generator=generator) * 254 - 127
    levels.scatter_(3, torch.randint(half, (*blocks, 2, 1), generator=generator), largest)
    # With scales that differ by more than four times, the native kernels would take some inputs out.
    x = (levels * 2.0 ** torch.randint(-7, -4, (*blocks, 1, 1), generator=generator)).flatten(1)
    return x if order is None else x[:, order.cpu().argsort()]
