"""A SentencePiece BPE model as a transformers tokenizer with the same ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surefoot.models.convert.base import Unmappable

_BPE, _NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 2, 1, 2, 3, 4
_TRIALS = ("Hello, world!", " two  spaces\n\n\tand 1234.5", "你好，世界。🙂", "people and philosophy")


def tokenizer_from(file: Path, specials: Sequence[str] = (), prefix: Sequence[str] = (), **options: Any) -> Any:
    """`specials` get the ids after the model's own, if they are new. `prefix` goes before every text."""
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
    core = _core(model)
    core.add_special_tokens([*(each.piece for each in model.pieces if each.type in (_UNKNOWN, _CONTROL)), *specials])
    for text in _TRIALS:
        if core.encode(text).ids != original.encode(text):
            raise Unmappable(f"the mapped tokenizer splits {text!r} differently from its own")
    if prefix:
        ids = [(token, core.token_to_id(token)) for token in prefix]
        core.post_processor = processors.TemplateProcessing(single=[*prefix, "$A"], special_tokens=ids)
    numbers = {"unk_token": original.unk_id(), "bos_token": original.bos_id(), "eos_token": original.eos_id()}
    named = {role: original.id_to_piece(number) for role, number in numbers.items() if number >= 0}
    return PreTrainedTokenizerFast(tokenizer_object=core, **named, **options)


def _core(model: Any) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    vocabulary, rules = {each.piece: number for number, each in enumerate(model.pieces)}, model.normalizer_spec
    # SentencePiece joins the two neighbours whose union has the best score.
    ordinary = sorted((each for each in model.pieces if each.type == _NORMAL), key=lambda each: -each.score)
    halves = ((each.piece[:cut], each.piece[cut:]) for each in ordinary for cut in range(1, len(each.piece)))
    merges = [(left, right) for left, right in halves if left in vocabulary and right in vocabulary]
    whole = sorted((each.piece for each in model.pieces if each.type == _USER_DEFINED), key=len, reverse=True)
    options = {"fuse_unk": True, "byte_fallback": model.trainer_spec.byte_fallback, "ignore_merges": bool(whole)}
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=model.pieces[model.trainer_spec.unk_id].piece, **options))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    core.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    if whole:
        escaped = ("".join(f"\\x{{{ord(letter):x}}}" for letter in piece) for piece in whole)
        core.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(escaped)), "isolated")
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*undo, decoders.Strip(" ", left=int(rules.add_dummy_prefix))])
    return core
