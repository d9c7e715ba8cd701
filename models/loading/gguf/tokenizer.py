"""Rebuilds a model's original tokenizer from what a GGUF file keeps of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from ...errors import LoadError
from .pre_tokenizers import IMPLIED_BY_ARCHITECTURE, PRE_TOKENIZERS, PreTokenizer
from .vocabulary import Vocabulary, damaged

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space so.
_LONGEST_PIECE = 512  # This is SentencePiece's own limit. Finding a piece's merges takes quadratic time.
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def build_tokenizer(metadata: Mapping[str, Any]) -> PreTrainedTokenizerFast:
    """Returns the tokenizer that a file's metadata describes, with its chat templates."""
    from transformers import PreTrainedTokenizerFast

    vocabulary = Vocabulary(metadata)
    # transformers copies the backend that it is given through JSON, so it is filled in afterwards.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(BPE()))
    backend = tokenizer.backend_tokenizer
    if vocabulary.model == "gpt2":
        method = _pre_tokenizer(vocabulary, str(metadata.get("general.architecture")))
        _set_up_byte_level(backend, vocabulary, method)
        backend.post_processor = _post_processor(vocabulary, method.adds_bos)
    else:
        _set_up_sentencepiece(backend, vocabulary)
        backend.post_processor = _post_processor(vocabulary, adds_bos=True)
    backend.add_special_tokens(vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN))
    for attribute, role in _ROLES.items():
        setattr(tokenizer, attribute, vocabulary.token_for(role))
    tokenizer.chat_template = _chat_templates(metadata)
    return tokenizer


def end_token_ids(metadata: Mapping[str, Any]) -> frozenset[int]:
    """Returns the tokens that end a text, a turn or a message."""
    vocabulary = Vocabulary(metadata)
    return frozenset(vocabulary.ids[token] for token in vocabulary.end_tokens())


def _pre_tokenizer(vocabulary: Vocabulary, architecture: str) -> PreTokenizer:
    name: str | None = vocabulary.value("pre", "")
    if name in ("", "default"):
        name = IMPLIED_BY_ARCHITECTURE.get(architecture)
    if name is None:
        problem = "the GGUF file does not say how text is split into words (tokenizer.ggml.pre)"
        raise LoadError(f"{problem}, so its token ids would be wrong. Use a newer conversion of the model.")
    if name not in PRE_TOKENIZERS:
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise LoadError(f"the GGUF file has the pre-tokenizer {name!r}; Headrace knows {known}.")
    return PRE_TOKENIZERS[name]


def _set_up_byte_level(backend: Tokenizer, vocabulary: Vocabulary, method: PreTokenizer) -> None:
    ids = _used_ids(vocabulary)
    backend.model = BPE(ids, _listed_merges(vocabulary, ids), ignore_merges=method.ignore_merges)
    if method.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in method.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _add_user_defined(backend, vocabulary, normalized=False)


def _set_up_sentencepiece(backend: Tokenizer, vocabulary: Vocabulary) -> None:
    ids, unknown = _used_ids(vocabulary), vocabulary.token_for("unknown")
    merges = _sentencepiece_merges(vocabulary, ids)
    backend.model = BPE(
        ids, merges, unk_token=unknown if unknown in ids else None, fuse_unk=True, byte_fallback=True
    )
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefixed := vocabulary.value("add_space_prefix", True):
        # Mistral's templates write the space after a control token themselves.
        if "[INST]" in vocabulary.of_type(TokenType.CONTROL):
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    # SentencePiece looks for these in the normalised text. But with a prefix, each would get one too.
    _add_user_defined(backend, vocabulary, normalized=not prefixed)


def _add_user_defined(backend: Tokenizer, vocabulary: Vocabulary, normalized: bool) -> None:
    """These are cut out of a text whole, as control tokens are, but they count as text."""
    tokens = vocabulary.of_type(TokenType.USER_DEFINED)
    backend.add_tokens([AddedToken(token, normalized=normalized) for token in tokens])


def _used_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Leaves out the names that a converter makes up to fill the embedding's last rows: they are no text."""
    ids = dict(vocabulary.ids)
    while ids and vocabulary.types[len(ids) - 1] == TokenType.UNUSED:
        ids.popitem()
    if not ids:
        raise damaged("tokens", "has no token that is in use")
    return ids


def _listed_merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise damaged("merges", f"has {merge!r}, which does not join two tokens into a third")
        merges.append((left, right))
    return merges


def _sentencepiece_merges(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best piece. This lists them in that order.

    It numbers its pieces from the best, so that order stands where nothing else gives one.
    """
    scores = vocabulary.per_token("scores", len(vocabulary.tokens), 0.0, float, int)
    pieces = vocabulary.of_type(TokenType.NORMAL)
    known = set(pieces)
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise damaged("tokens", f"has a piece of more than {_LONGEST_PIECE} characters")
    if len({scores[vocabulary.ids[piece]] for piece in pieces}) > 1:
        # Runs of spaces have equal scores, and then the leftmost pair wins: the one that has grown most.
        pieces.sort(key=lambda piece: (scores[vocabulary.ids[piece]], len(piece)), reverse=True)
    elif "merges" in vocabulary:  # A file that was made from tokenizer.json has no real scores.
        return _listed_merges(vocabulary, ids)
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]


def _post_processor(vocabulary: Vocabulary, adds_bos: bool) -> processors.PostProcessor:
    """Puts the BOS and EOS tokens round a text, where the file asks for them."""
    added = []
    for role, default in (("bos", adds_bos), ("eos", False)):
        if vocabulary.value(f"add_{role}_token", default) and (token := vocabulary.token_for(role)):
            added.append({"id": role, "ids": [vocabulary.ids[token]], "tokens": [token]})
    roles = {each["id"] for each in added}
    template = [part for part in ("bos", "$A", "eos") if part in roles or part == "$A"]
    return processors.TemplateProcessing(single=template, special_tokens=added)


def _chat_templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """Returns the only template, or all of them by name, as transformers keeps them."""
    templates = {}
    for key in metadata:
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(metadata[key], str):
                raise LoadError(f"the GGUF file's {key} is not text. Download or convert the file again.")
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = metadata[key]
    return templates if templates.keys() - {"default"} else templates.get("default")
