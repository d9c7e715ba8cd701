"""Every quantised type against the gguf package's own decoding."""

import gguf
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from headrace.models.errors import LoadError
from headrace.models.loading.gguf import stored
from headrace.models.loading.gguf.header import read_header
from headrace.models.loading.gguf.repack import REPACKINGS
from support.gguf_files import GgufModel, random_blocks

OWN_SIZE = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
EXACT = [*OWN_SIZE, "Q2_K", "Q3_K"]
ROWS, DEPTH = 41, 768


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(stored, "_PIECE_WEIGHTS", 7 * DEPTH)
    monkeypatch.setattr(stored, "_KEPT_BYTES", 5000)


def written(folder, kind, blocks):
    """Returns a matrix of these blocks from a file, and its weights as the gguf package has them."""
    array = np.resize(blocks, (ROWS, DEPTH // gguf.GGML_QUANT_SIZES[kind][0] * blocks.shape[1]))
    path = GgufModel("llama", {}, {"matrix": (array, kind)}).write(folder / "matrix.gguf")
    tensor = stored.StoredTensor.whole(read_header(path).tensors["matrix"], stored.MappedFile(path))
    with np.errstate(all="ignore"):
        return tensor, torch.from_numpy(gguf.quants.dequantize(array, kind))


def test_every_type_that_the_package_decodes_is_read():
    def is_decoded(kind):
        try:
            gguf.quants.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            return False
        return True

    assert set(filter(is_decoded, Type)) <= {*REPACKINGS, *stored.FLOAT_TYPES}


@pytest.mark.parametrize("name", EXACT)
def test_weights_keep_their_bits_in_any_order_of_rows(tmp_path, name):
    tensor, expected = written(tmp_path, Type[name], random_blocks(Type[name])[0])
    assert torch.equal(tensor.floats().view(torch.int32), expected.view(torch.int32))
    rows = np.random.default_rng(0).permutation(30)
    assert torch.equal(tensor[11:][rows].floats(), expected[11:][rows])


@pytest.mark.parametrize("name", OWN_SIZE)
def test_a_matrix_is_at_most_three_percent_larger_than_in_the_file(tmp_path, name):
    tensor, _ = written(tmp_path, Type[name], random_blocks(Type[name])[0])
    assert sum(each.nbytes for each in tensor.saved().read().values()) <= 1.03 * tensor.info.nbytes


@pytest.mark.parametrize("name", [kind.name for kind in REPACKINGS if kind.name not in EXACT])
def test_the_other_types_are_within_half_a_step_of_8_bits(tmp_path, name):
    blocks, largest = random_blocks(Type[name])
    tensor, expected = written(tmp_path, Type[name], blocks[(largest > 1) & (largest < 1e4)])
    errors = (tensor.floats() - expected).view(-1, 32).abs().amax(1)
    # The step itself is rounded to float16.
    assert (errors <= expected.view(-1, 32).abs().amax(1) * (0.5 / 127 + 2**-11)).all()


def test_the_pages_that_were_read_leave_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_PIECE_WEIGHTS", 1 << 19)
    array = np.zeros((4096, 34 * 256), np.uint8)
    path = GgufModel("llama", {}, {"matrix": (array, Type.Q8_0)}).write(tmp_path / "matrix.gguf")
    tensor = stored.StoredTensor.whole(read_header(path).tensors["matrix"], stored.MappedFile(path))
    tensor.saved().read()
    (resident,) = (each.rss for each in psutil.Process().memory_maps() if each.path == str(path))
    assert resident < array.nbytes / 4


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "IQ2_XS"])
def test_scales_that_are_not_finite_are_refused(tmp_path, name):
    blocks = random_blocks(Type[name])[0][:100].copy()
    blocks[77] = 0xFF
    with pytest.raises(LoadError, match="damaged: tensor 'matrix' has scales that are not finite"):
        written(tmp_path, Type[name], blocks)[0].floats()
