"""`pytorch_model.bin` gives the model that its safetensors give, and holds nothing but tensors."""

import json
import os
import shutil

import pytest
import torch

from headrace.models.errors import LoadError
from headrace.models.loading.checkpoint import read_tensors
from headrace.pipeline import Engine
from support.checkpoints import random_model, save

SMALL = {"kv_cache_tokens": 64, "max_step_tokens": 16, "max_step_rows": 2}


def save_shards(tensors, folder):
    places = {name: f"pytorch_model-0000{at % 2 + 1}-of-00002.bin" for at, name in enumerate(tensors)}
    for shard in set(places.values()):
        torch.save({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


def save_whole(tensors, folder, **options):
    torch.save(tensors, folder / "pytorch_model.bin", **options)


def save_before_archives(tensors, folder):
    transposed = {name: torch.nn.Parameter(each.t().contiguous().t()) for name, each in tensors.items()}
    save_whole(transposed, folder, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("write", [save_whole, save_shards, save_before_archives])
async def test_a_pickle_gives_the_same_model(tmp_path, write):
    model = random_model(tie_word_embeddings=True)
    safe = save(model, tmp_path / "safe", tokenizer=False)
    pickled = shutil.copytree(safe, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    write(model.state_dict(), pickled)
    async with Engine.open(safe, **SMALL) as expected, Engine.open(pickled, **SMALL) as found:
        answers = [await engine.generate([1, 2], max_new_tokens=3, seed=0) for engine in (expected, found)]
        assert answers[0].sequences == answers[1].sequences
        await expected.update_weights(pickled)
        assert found.info.system_fingerprint == expected.info.system_fingerprint


def test_an_archive_is_mapped(tmp_path):
    save_whole({"weight": torch.ones(4)}, tmp_path)
    weight = read_tensors(tmp_path)["weight"]
    path = tmp_path / "pytorch_model.bin"
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(weight.numpy().tobytes()))
        file.write(bytes(weight.nbytes))
    assert not weight.any()


class MakesFolder:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


@pytest.mark.parametrize("archive", [False, True])
def test_anything_but_tensors_is_refused_and_no_code_runs(tmp_path, archive):
    weight = torch.ones(2, 2)
    for content in (
        {"weight": MakesFolder(tmp_path / "ran")},
        {"weight": weight, "step": 3},
        {"model": {"weight": weight}},
        {"weight": weight.to("meta")},
        {0: weight},
        [weight],
    ):
        save_whole(content, tmp_path, _use_new_zipfile_serialization=archive)
        with pytest.raises(LoadError, match=r"pytorch_model\.bin.*safetensors"):
            read_tensors(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_or_missing_shard_is_named(tmp_path):
    save_shards({"first": torch.ones(99), "second": torch.ones(99)}, tmp_path)
    shard = max(tmp_path.glob("*.bin"))
    for content in (shard.read_bytes()[:500], b"", b"version https://git-lfs.github.com/spec/v1\n", None):
        shard.unlink() if content is None else shard.write_bytes(content)
        with pytest.raises(LoadError, match=shard.name):
            read_tensors(tmp_path)
