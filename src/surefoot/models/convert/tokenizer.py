"""Converts a SentencePiece BPE model to a transformers tokenizer with the same ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surefoot.models.convert.base import Unmappable

_BPE = 2
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_TEST_TEXTS = ("Hello, world!", " two  spaces\n\n\tand 1234.5", "你好，世界。🙂", "people and philosophy")


def tokenizer_from(file: Path, specials: Sequence[str] = (), prefix: Sequence[str] = (), **options: Any) -> Any:
    """Converts a SentencePiece model. New `specials` get the ids after its own, and `prefix` starts every text."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    from tokenizers import processors
    from transformers import PreTrainedTokenizerFast

    try:
        original = SentencePieceProcessor(model_file=str(file))
    except (RuntimeError, OSError):
        raise Unmappable(f"{file.name} is missing, or is no SentencePiece model") from None
    model = sentencepiece_model_pb2.ModelProto.FromString(file.read_bytes())
    if model.trainer_spec.model_type != _BPE:
        raise Unmappable("its tokenizer is not BPE")
    backend = _build_backend(model)
    backend.add_special_tokens([*_pieces_of_type(model, _UNKNOWN, _CONTROL), *specials])
    for text in _TEST_TEXTS:
        if backend.encode(text).ids != original.encode(text):
            raise Unmappable(f"the mapped tokenizer splits {text!r} differently from its own")
    if prefix:
        ids = [(token, backend.token_to_id(token)) for token in prefix]
        backend.post_processor = processors.TemplateProcessing(single=[*prefix, "$A"], special_tokens=ids)
    special_ids = {"unk_token": original.unk_id(), "bos_token": original.bos_id(), "eos_token": original.eos_id()}
    named_tokens = {role: original.id_to_piece(token_id) for role, token_id in special_ids.items() if token_id >= 0}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named_tokens, **options)


def _build_backend(model: Any) -> Any:
    """Builds a `tokenizers.Tokenizer` from a SentencePiece model, without special tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    vocabulary = {entry.piece: token_id for token_id, entry in enumerate(model.pieces)}
    user_defined = sorted(_pieces_of_type(model, _USER_DEFINED), key=len, reverse=True)
    bpe = models.BPE(
        vocabulary,
        _merges(model, vocabulary),
        unk_token=model.pieces[model.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=model.trainer_spec.byte_fallback,
        ignore_merges=bool(user_defined),
    )
    backend = Tokenizer(bpe)
    backend.normalizer = _normalizer(model.normalizer_spec)
    if user_defined:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(_escape, user_defined))), "isolated")
    strip_prefix = decoders.Strip(" ", left=int(model.normalizer_spec.add_dummy_prefix))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip_prefix]
    )
    return backend


def _pieces_of_type(model: Any, *types: int) -> list[str]:
    return [entry.piece for entry in model.pieces if entry.type in types]


def _merges(model: Any, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Returns the BPE merges, best first: SentencePiece joins the two neighbours whose union has the best score."""
    normal = [entry for entry in model.pieces if entry.type == _NORMAL]
    merges = []
    for entry in sorted(normal, key=lambda entry: -entry.score):
        for cut in range(1, len(entry.piece)):
            left = entry.piece[:cut]
            right = entry.piece[cut:]
            if left in vocabulary and right in vocabulary:
                merges.append((left, right))
    return merges


def _normalizer(spec: Any) -> Any:
    from tokenizers import Regex, normalizers

    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(Regex(" +"), " "))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    steps.append(normalizers.Replace(" ", "▁"))
    return normalizers.Sequence(steps)


def _escape(piece: str) -> str:
    """Returns a regular expression that matches a SentencePiece token literally."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in piece)
