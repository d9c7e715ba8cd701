"""The names that stand for a GGUF model: files, folders, parts and the hub, which is a mock."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError, OfflineModeIsEnabled

from headrace.models.architectures import ARCHITECTURES, COMPOSITES
from headrace.models.errors import LoadError
from headrace.models.loading.opening import open_checkpoint
from headrace.pipeline import Engine
from support.gguf_files import GgufModel, block_model, convert, logprobs, small_engine

REPO = "someone/Tiny-GGUF"
PARTS = [f"Q8_0/Tiny-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
FILES = ["Tiny-Q4_K_M.gguf", "Tiny.Q6_K.gguf", "Tiny-Q6_K_L.gguf", "tiny-f16.GGUF", "Tiny-BF16.gguf"]
CHOICES = "Q8_0, BF16, Q4_K_M, Q6_K_L, Q6_K, f16"


@pytest.fixture(scope="module")
def converted():
    return convert(block_model(), "Q4_0 Q8_0")


@pytest.fixture
def published(converted, tmp_path):
    """A folder with many quantisations of a model."""
    folder = tmp_path / "published"
    (folder / "Q8_0").mkdir(parents=True)
    converted.write(folder / "Q8_0/Tiny-Q8_0.gguf", split_max_tensors=8)
    for name in FILES:
        converted.write(folder / name)
    GgufModel("clip", {}, converted.tensors).write(folder / "mmproj-Tiny-f16.gguf")
    return folder


class Hub:
    revision = None  # Every call has to ask for it.

    def __init__(self, folder, cache):
        self.folder, self.fetched, self.is_online = folder, [], True
        self.snapshot = cache / f"models--{REPO.replace('/', '--')}/snapshots/{'0' * 40}"

    def list_repo_files(self, repo, revision):
        assert (repo, revision) == (REPO, self.revision)
        if not self.is_online:
            raise OfflineModeIsEnabled("offline mode is enabled")
        return [str(path.relative_to(self.folder)) for path in self.folder.rglob("*.*")]

    def hf_hub_download(self, repo, name, revision):
        if not self.is_online or name not in self.list_repo_files(repo, revision):
            raise EntryNotFoundError(name)
        self.fetched.append(name)
        (path := self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():  # As in the hub's cache, it is a link to a file of another name.
            path.symlink_to(
                shutil.copy(self.folder / name, self.snapshot.parents[1] / str(len(self.fetched)))
            )
        return str(path)

    def snapshot_download(self, repo, revision, allow_patterns, ignore_patterns):
        for pattern in allow_patterns:
            for path in self.folder.glob(pattern):
                self.hf_hub_download(repo, path.name, revision)
        return str(self.snapshot)


@pytest.fixture(autouse=True)
def hub(published, tmp_path, monkeypatch):
    hub = Hub(published, tmp_path / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for name in ("list_repo_files", "hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def opened(name, revision=None):
    return open_checkpoint(str(name), ARCHITECTURES, COMPOSITES, revision)


def refusal(name, revision=None):
    with pytest.raises(LoadError) as caught:
        opened(name, revision)
    return str(caught.value)


async def test_parts_give_what_the_whole_gives(published):
    async with small_engine(published / FILES[0]) as whole, small_engine(f"{REPO}:q8_0") as parts:
        assert await logprobs(whole) == await logprobs(parts)
        assert parts.info.model == f"{REPO}:q8_0"


@pytest.mark.parametrize("name", [*PARTS, "Q8_0"])
def test_any_part_or_their_folder_names_the_whole(published, converted, name):
    header = opened(published / name).header
    assert (header.path, header.tensors.keys()) == (published / PARTS[0], converted.tensors.keys())


def test_the_first_part_may_hold_only_metadata(converted, tmp_path):
    converted.write(tmp_path / "model.gguf", split_max_tensors=100, small_first_shard=True)
    assert opened(tmp_path).header.tensors.keys() == converted.tensors.keys()


@pytest.mark.parametrize("part", PARTS)
def test_a_missing_part_is_named_before_any_is_fetched(published, hub, part):
    (published / part).unlink()
    assert f"{published / part} is missing" in refusal(published / "Q8_0")
    assert f"lacks {part}" in refusal(f"{REPO}:Q8_0")
    assert not hub.fetched


def test_a_renamed_or_misplaced_part_is_refused(published):
    assert "is part 1 of 3" in refusal(shutil.copy(published / PARTS[0], published / "renamed.gguf"))
    shutil.copy(published / PARTS[2], published / PARTS[1])
    assert f"{PARTS[1]} is part 3 of 3" in refusal(published / PARTS[0])


def test_a_file_needs_no_suffix(published):
    assert opened((published / FILES[0]).rename(published / "sha256-0123")).quantization == "Q8_0"


def test_a_folder_with_one_model_opens_it_whatever_lies_beside(published, tiny):
    for name in FILES[1:]:
        (published / name).unlink()
    shutil.copy(tiny / "config.json", published)
    assert opened(published).header.path == published / FILES[0]


def test_a_folder_with_several_models_lists_them_and_takes_a_choice(published):
    assert refusal(published).endswith(f"{published}:BF16, from: {CHOICES.removeprefix('Q8_0, ')}")
    assert opened(f"{published}:q8_0").header.path == published / PARTS[0]


def test_safetensors_go_before_gguf_files(published, hub, tiny):
    shutil.copytree(tiny, published, dirs_exist_ok=True)
    assert opened(published).config.hidden_size == opened(REPO).config.hidden_size == 72
    assert not any(name.endswith(".gguf") for name in hub.fetched)


@pytest.mark.parametrize(
    ("choice", "files"),
    [
        ("Q4_K_M", FILES[:1]),
        ("q4_k_m", FILES[:1]),
        ("Q6_K", ["Tiny.Q6_K.gguf"]),
        ("F16", ["tiny-f16.GGUF"]),
        ("Tiny-BF16.gguf", ["Tiny-BF16.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[1], PARTS),
    ],
)
def test_only_the_chosen_files_are_fetched(hub, choice, files):
    assert opened(f"{REPO}:{choice}").header.path == hub.snapshot / files[0]
    assert hub.fetched == files


@pytest.mark.parametrize("choice", ["", ":", ":Q4_K", ":Q2_K", ":.*"])
@pytest.mark.parametrize("has_config", [False, True])
def test_without_a_choice_that_fits_the_choices_are_listed(published, hub, tiny, choice, has_config):
    if has_config:
        shutil.copy(tiny / "config.json", published)
    assert refusal(REPO + choice).endswith(f"{REPO}:Q8_0, from: {CHOICES}")
    assert set(hub.fetched) <= {"config.json"}


def test_an_ambiguous_choice_lists_names_that_are_not(published):
    shutil.copy(published / FILES[0], published / "Tiny-UD-Q4_K_M.gguf")
    assert refusal(f"{REPO}:Q4_K_M").endswith("from: Tiny-Q4_K_M.gguf, UD-Q4_K_M")
    assert opened(f"{REPO}:Tiny-Q4_K_M.gguf").header.path.name == FILES[0]


def test_what_was_fetched_opens_offline(hub):
    hub.is_online = False
    assert "offline mode" in refusal(f"{REPO}:Q8_0")
    hub.is_online = True
    path = opened(f"{REPO}:Q8_0").header.path
    hub.is_online = False
    assert opened(f"{REPO}:Q8_0").header.path == path
    assert "has no 'Q4_K_M' in the cache" in refusal(f"{REPO}:Q4_K_M")


def test_pickles_are_fetched_only_for_want_of_safetensors(published, hub, tiny):
    shutil.copytree(tiny, published, dirs_exist_ok=True)
    pickles = {"pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"}
    for name in [*pickles, "training_args.bin"]:
        (published / name).touch()
    opened(REPO)
    assert not any(name.endswith(".bin") for name in hub.fetched)
    for folder in (published, hub.snapshot):
        (folder / "model.safetensors").unlink()
    opened(REPO)
    assert {name for name in hub.fetched if name.endswith((".bin", ".gguf"))} == pickles


async def test_a_revision_is_asked_for_in_every_call_but_not_for_the_draft_model(published, hub, tiny):
    hub.revision = "v1"
    assert refusal(REPO, "v1").endswith(CHOICES)
    assert opened(f"{REPO}:Q8_0", "v1").header.path == hub.snapshot / PARTS[0]
    shutil.copytree(tiny, published, dirs_exist_ok=True)
    async with Engine.open(REPO, revision="v1", speculate=tiny, kv_cache_tokens=64):
        assert "model.safetensors" in hub.fetched


def test_offline_a_revision_takes_only_its_own_files(hub):
    path = opened(f"{REPO}:Q8_0").header.path
    (refs := hub.snapshot.parents[1] / "refs").mkdir()
    (refs / "v1").write_text(hub.snapshot.name)
    hub.is_online = False
    for revision in ("v1", hub.snapshot.name):
        hub.revision = revision
        assert opened(f"{REPO}:Q8_0", revision).header.path == path
    hub.revision = "v2"
    assert "offline mode" in refusal(f"{REPO}:Q8_0", "v2")


def test_what_is_on_the_disk_has_no_revision(published, tiny):
    for name in (tiny, published / FILES[0], f"{published}:Q8_0"):
        assert "Leave revision out" in refusal(name, "main")


def test_a_file_that_does_not_exist_is_not_looked_for_on_the_hub(tmp_path):
    assert refusal("models/absent.gguf").startswith("there is no file models/absent.gguf")
