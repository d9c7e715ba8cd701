"""Finds the GGUF file that a name stands for: on the disk, or on the Hugging Face hub."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ...errors import LoadError
from ..checkpoint import reading
from .part_names import PART, part_names

_HUB_CHOICE = re.compile(r"([\w.-]+/[\w.-]+):(.*)")
# Projectors, layers for multi-token prediction and importance matrices are published beside their models.
_COMPANION = re.compile(r"mmproj|^mtp-|^imatrix|\.imatrix\.gguf$|^\._", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d|BF16|F16|F32|FP16|MXFP4|NVFP4)\w*", re.IGNORECASE)


def find_hub_gguf(model: str, revision: str | None) -> Path | None:
    """Downloads the choice after a hub id's colon, and returns the file or its first part."""
    match = _HUB_CHOICE.fullmatch(model)
    return _download(match[1], match[2], revision) if match else None


def find_local_gguf(model: str) -> Path | None:
    """Takes a file, a folder, or a folder with a choice after a colon."""
    path = Path(model).expanduser()
    with reading(model):
        if path.is_file():
            return path
        if path.is_dir():
            return None if has_safetensors(path) else _in_folder(path, "")
        folder, _, choice = model.rpartition(":")
        if folder and (path := Path(folder).expanduser()).is_dir():
            if not (found := _in_folder(path, choice)):
                raise LoadError(f"{path} has no GGUF files to choose {choice!r} from")
            return found
    if _is_gguf(model) and not _HUB_CHOICE.fullmatch(model):
        raise LoadError(f"there is no file {model}. A file on the hub is named as org/repo:Q4_K_M.")
    return None


def has_safetensors(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors*"))


def ask_for_choice(repo: str, revision: str | None) -> None:
    """Raises with a list of the repository's GGUF files, if it has any."""
    try:
        models = _models(_hub_files(repo, revision))
    except LoadError:
        return
    if models:
        raise _undecided(repo, "has GGUF files", models)


def _in_folder(folder: Path, choice: str) -> Path | None:
    names = [path.name for path in folder.glob("*") if _is_gguf(path.name)]
    if choice or not names:  # The parts of a large model often have a folder to themselves.
        names += [path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf")]
    if not (models := _models(names)):
        return None
    return folder / (models[0] if len(models) == 1 and not choice else _choose(str(folder), models, choice))


def _download(repo: str, choice: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    files = _hub_files(repo, revision)
    if not (models := _models(files)):
        raise LoadError(f"{repo} has no GGUF files to choose {choice!r} from. Name it without the colon.")
    offline = any(files.values())
    names = part_names(
        _choose(repo, models, choice, " in the cache, and the hub cannot be reached" * offline)
    )
    if missing := [name for name in names if name not in files]:
        raise LoadError(f"{repo} lacks {missing[0]}{' in the cache' * offline}, one of {len(names):,} parts")
    with reading(f"{names[0]} of {repo} from the Hugging Face hub"):
        paths = [files[name] or Path(hf_hub_download(repo, name, revision=revision)) for name in names]
    return paths[0]


def _hub_files(repo: str, revision: str | None) -> dict[str, Path | None]:
    """Lists a repository. If the hub does not answer, it lists the cached files, with their paths."""
    from huggingface_hub import list_repo_files

    with reading(f"{repo!r} from the Hugging Face hub"):
        try:
            return dict.fromkeys(list_repo_files(repo, revision=revision))
        except Exception:  # Each version of the hub's client has other errors for that.
            if not (cached := _cached_files(repo, revision)):
                raise
            return dict(cached)


def _cached_files(repo: str, revision: str | None) -> dict[str, Path]:
    """Without a revision, files may have been fetched at any earlier commit too."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    name = revision or "main"
    commit = ref.read_text() if (ref := cache / "refs" / name).is_file() else name
    others = [] if revision else sorted(cache.glob("snapshots/*"), key=lambda each: each.stat().st_mtime)
    snapshots = [*others, cache / "snapshots" / commit]  # The last one's files win.
    paths = ((snapshot, path) for snapshot in snapshots for path in snapshot.rglob("*") if path.is_file())
    return {path.relative_to(snapshot).as_posix(): path for snapshot, path in paths if _is_gguf(path.name)}


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _stem(name: str) -> str:
    return PART.sub(".gguf", name)[: -len(".gguf")]


def _models(names: Iterable[str]) -> list[str]:
    """Returns a file of each model. Companions count only where there is nothing else."""
    files = sorted(filter(_is_gguf, names), key=lambda name: (not PART.search(name), name))
    models = [name for name in files if not _COMPANION.search(PurePosixPath(name).name)] or files
    return sorted({_stem(name): name for name in models}.values())  # A whole file goes before its parts.


def _matches(models: list[str], choice: str) -> list[str]:
    """A choice is a file's name, or a word of it. Q6_K is no word of Q6_K_L, nor F16 of BF16."""
    wanted = (_stem(choice) if _is_gguf(choice) else choice).lower()
    word = re.compile(rf"(?<![a-z\d]){re.escape(wanted)}(?!\w)", re.IGNORECASE)
    exact = [name for name in models if _stem(name).lower() == wanted]
    return exact or [name for name in models if wanted and word.search(_stem(name))]


def _choose(source: str, models: list[str], choice: str, where: str = "") -> str:
    match _matches(models, choice):
        case [only]:
            return only
        case []:
            raise _undecided(source, f"has no {choice!r}{where}" if choice else "has GGUF files", models)
        case several:
            raise _undecided(source, f"has several files for {choice!r}", several)


def _undecided(source: str, problem: str, models: list[str]) -> LoadError:
    words = [match[0] if (match := _QUANTIZATION.search(_stem(name))) else "" for name in models]
    pairs = zip(models, words, strict=True)
    choices = [word if _matches(models, word) == [name] else f"{_stem(name)}.gguf" for name, word in pairs]
    return LoadError(
        f"{source} {problem}. Choose one, as in {source}:{choices[0]}, from: {', '.join(choices)}"
    )
