"""Trains a lossless SentencePiece tokenizer."""

import heapq
import io
import logging
import math
import random
from collections.abc import Sequence

import numpy as np
import sentencepiece

from llm import hardware
from llm.cluster import hosts
from llm.data.readers import File, pieces
from llm.data.store import cache_key, stamps
from llm.data.tokenizer import SentencePiece
from llm.errors import UserError
from llm.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

MIN_VOCAB_SIZE = 300
SAMPLE_LENGTH = 20_000_000  # characters
_SENTENCE_LENGTH = 2048
_RESERVED = 3 + 256  # <unk>, <s>, </s> and the bytes


def train_tokenizer(
    files: Sequence[File], vocab_size: int, special_tokens: Sequence[str] = ()
) -> SentencePiece:
    """BPE with byte fallback and no normalisation. A small corpus may give fewer tokens."""
    if (free := vocab_size - _RESERVED - len(special_tokens)) < 32:
        raise UserError(f"tokenizer.vocab_size must be at least {vocab_size - free + 32} here")
    with hosts.watched("training a tokenizer", math.inf):  # it reads the whole corpus
        text = hosts.from_first(lambda: _trained(files, vocab_size, special_tokens, free).hex())
    return SentencePiece(bytes.fromhex(text))


def _trained(
    files: Sequence[File], vocab_size: int, special_tokens: Sequence[str], free: int
) -> bytes:
    key = cache_key(files, stamps(files), vocab_size, special_tokens)
    cached = cache_folder("tokenizers") / f"{key}.model"
    if cached.exists():
        return cached.read_bytes()
    sentences = _sample(files)
    if not sentences:
        raise UserError("there is no text to train a tokenizer on; check the training files")
    log.info("training a tokenizer of %s tokens", f"{vocab_size:,}")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_without_rare_characters(sentences, free // 2)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        user_defined_symbols=list(special_tokens),
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        character_coverage=0.9999,
        max_sentence_length=4 * _SENTENCE_LENGTH,
        num_threads=hardware.cores(),
        minloglevel=2,
    )
    write_atomically(cached, model.getvalue())
    return model.getvalue()


def _sample(files: Sequence[File]) -> list[str]:
    """A uniform sample of the whole corpus: the stretches with the highest random numbers."""
    draw = random.Random(0).random
    kept: list[tuple[float, str]] = []
    length = 0
    for file in files:
        for text, *_ in pieces(file):
            for start in range(0, len(text), _SENTENCE_LENGTH):
                sentence = text[start : start + _SENTENCE_LENGTH]
                heapq.heappush(kept, (draw(), sentence))
                length += len(sentence)
                while length > SAMPLE_LENGTH:
                    length -= len(heapq.heappop(kept)[1])
    return [sentence for _, sentence in kept]


def _without_rare_characters(sentences: list[str], most: int) -> list[str]:
    """Keeps the `most` commonest, which leaves room for merges in any script.

    The others become tabs, which SentencePiece takes as bounds, and are later spelt in bytes.
    """
    counts = np.bincount(np.frombuffer("".join(sentences).encode("utf-32-le"), np.uint32))
    by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    rare = dict.fromkeys(by_count[most:].tolist(), "\t")
    rare[0x2585] = "\t"  # SentencePiece reserves it, and drops any sentence that has it
    return [sentence.translate(rare) for sentence in sentences]
