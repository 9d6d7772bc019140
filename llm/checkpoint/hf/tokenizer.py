"""Writes a tokenizer so that `AutoTokenizer` gives our ids."""

import codecs
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors

from llm.checkpoint.hf.family import Json
from llm.data.tokenizer import SPACE_MARK, JsonTokenizer, Tokenizer
from llm.errors import UserError
from llm.files import write_atomically, write_json
from llm.model.config import ModelConfig

_PROBE = "The rope's 120 fathoms long.\n\ndef f(x):\n\treturn  x   # 밧줄을 꼬다 "
_Model = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_Piece = _Model.SentencePiece


def token_ids(tokenizer: Tokenizer, model: ModelConfig) -> Json:
    """The special ids that their configs state. Those of an imported model stay as they were."""
    ids: Json = {
        "bos_token_id": next(iter(tokenizer.prefix), None),
        "eos_token_id": next(reversed(tokenizer.ending), None),
        "pad_token_id": None if model.type == "decoder" else 0,
    }
    original = tokenizer.settings("config.json")
    ids = {key: original.get(key, value) for key, value in ids.items()}
    if model.head == "score" and ids["pad_token_id"] in tokenizer.stop_ids:
        ids["pad_token_id"] = None  # transformers would score the token before the last
    return ids | ({"decoder_start_token_id": model.start_id} if model.encoder_layers else {})


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, model: ModelConfig, same_family: bool
) -> None:
    settings = tokenizer.settings("tokenizer_config.json")
    for name, token in tokenizer.settings("special_tokens_map.json").items():
        settings.setdefault(name, _spelling(token))
    settings.pop("auto_map", None)  # it names code that is not carried along
    if tokenizer.eos_token:
        settings["eos_token"] = tokenizer.eos_token
    content = tokenizer.content.removeprefix(codecs.BOM_UTF8)
    as_it_came = isinstance(tokenizer, JsonTokenizer)
    suffix = tokenizer.suffix if model.type == "decoder" else tokenizer.ending
    if not as_it_came or suffix != tokenizer.suffix:
        rebuilt = tokenizers.Tokenizer.from_buffer(content) if as_it_came else _rebuilt(tokenizer)
        frame = [(rebuilt.id_to_token(n), n) for n in tokenizer.prefix + suffix]
        template = [token for token, _ in frame]
        template.insert(len(tokenizer.prefix), "$A")
        rebuilt.post_processor = processors.TemplateProcessing(template, None, frame)
        content, as_it_came = rebuilt.to_str().encode(), False
    if not (as_it_came and same_family):
        # Any other class would rebuild the tokenizer in its own way.
        words = tokenizers.Tokenizer.from_buffer(content)
        named = {
            "bos_token": next(map(words.id_to_token, tokenizer.prefix), None),
            "pad_token": None if model.type == "decoder" else words.id_to_token(0),
            "mask_token": tokenizer.mask_token,
        }
        settings = {key: token for key, token in named.items() if token} | settings
        settings |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
    write_atomically(folder / "tokenizer.json", content)
    write_json(folder / "tokenizer_config.json", settings)
    if template_file := tokenizer.companions.get("chat_template.jinja"):
        write_atomically(folder / "chat_template.jinja", template_file)


def _spelling(token: Any) -> Any:
    if isinstance(token, list):
        return [_spelling(each) for each in token]
    return token.get("content") if isinstance(token, dict) else token


def _rebuilt(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A SentencePiece model in the terms of the tokenizers library."""
    proto = _Model.FromString(tokenizer.content)
    training, cleaning = proto.trainer_spec, proto.normalizer_spec
    # With real spaces in the pieces, no mark is needed, and a real U+2581 stays itself.
    scored = [(piece.piece.replace(SPACE_MARK, " "), piece.score) for piece in proto.pieces]
    model: Any
    if training.model_type == training.UNIGRAM:
        model = models.Unigram(scored, training.unk_id, training.byte_fallback)
    else:
        ids = {piece: n for n, (piece, _) in enumerate(scored)}
        # SentencePiece joins whichever neighbours make the piece with the best score.
        merges = [
            (piece[:cut], piece[cut:])
            for piece, _ in sorted(scored, key=lambda pair: -pair[1])
            if proto.pieces[ids[piece]].type == _Piece.NORMAL
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        unknown, fallback = scored[training.unk_id][0], training.byte_fallback
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=fallback)
    rebuilt = tokenizers.Tokenizer(model)
    steps: list[Any] = []
    undo: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if cleaning.precompiled_charsmap:
        steps.append(normalizers.Precompiled(cleaning.precompiled_charsmap))
    if cleaning.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if cleaning.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        undo.append(decoders.Strip(" ", 1, 0))
    rebuilt.normalizer, rebuilt.decoder = normalizers.Sequence(steps), decoders.Sequence(undo)
    for piece, (text, _) in zip(proto.pieces, scored, strict=True):
        if piece.type in (_Piece.CONTROL, _Piece.UNKNOWN, _Piece.USER_DEFINED):
            special = piece.type != _Piece.USER_DEFINED
            rebuilt.add_tokens([AddedToken(text, special=special, normalized=False)])
    if rebuilt.encode(_PROBE).ids != tokenizer.encode_plain([_PROBE])[0]:
        raise UserError(
            "this SentencePiece model has no equal tokenizer.json, so it cannot be exported"
        )
    return rebuilt
