"""Rows of tokens: to train a language model, or to fine-tune a published one."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from metaopt.tasks.datasets import ASCII_SYMBOLS, Arrays, Dataset, Splits
from metaopt.tasks.real import corpora
from metaopt.tasks.real.sources import HubFile, library

CONTEXT = 32
_SUBWORDS = 3072
_SENTENCE = 24  # tokens, with BERT's special ones
_HELD_TOKENS = 2**14
_HELD_ROWS = 1024
_LEAST_WORDS = 6

_NEOX_TOKENIZER = HubFile(
    "EleutherAI/pythia-14m",
    "cf967c0a9a04383db6f7b1108d86b2962634b4ac",
    "tokenizer.json",
    "870f4e2baa6b683221fa52004d5d6f40ab8c9d31961617304b78c910c2c3caf2",
)
_BERT_VOCABULARY = HubFile(
    "google/bert_uncased_L-2_H-128_A-2",
    "30b0a37ccaaa32f332884b96992754e246e48c5f",
    "vocab.txt",
    "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3",
)
BERT_PAD, BERT_MASK = 0, 103


def neox_tokens(paragraphs: Sequence[str], vocabulary: int | None = None) -> np.ndarray:
    """By GPT-NeoX's byte-pair encoding, or by as many of its first merges as fit `vocabulary`."""
    stored = json.loads(_NEOX_TOKENIZER.read())
    if vocabulary:
        model = stored["model"]
        model["vocab"] = {piece: n for piece, n in model["vocab"].items() if n < vocabulary}
        model["merges"] = [m for m in model["merges"] if m.replace(" ", "") in model["vocab"]]
        stored["added_tokens"] = []
    tokenizer = library("tokenizers").Tokenizer.from_str(json.dumps(stored))
    encoded = tokenizer.encode_batch([f"{paragraph}\n" for paragraph in paragraphs])
    return np.concatenate([encoding.ids for encoding in encoded]).astype(np.int32)


def bert_tokenizer() -> Any:
    pieces = _BERT_VOCABULARY.read().decode().split("\n")[:-1]
    return library("tokenizers").BertWordPieceTokenizer({p: n for n, p in enumerate(pieces)})


def _windows(tokens: np.ndarray, length: int) -> Arrays:
    rows = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return {"x": rows[:, :-1], "y": rows[:, 1:]}


def held_first(arrays: Arrays, held: int, train: int | None = None) -> Splits:
    """Validation and test rows come first, so that they are the same whatever is trained on."""
    places = {"train": slice(2 * held, train and 2 * held + train)}
    places |= {"valid": slice(held), "test": slice(held, 2 * held)}
    return {split: {k: x[rows] for k, x in arrays.items()} for split, rows in places.items()}


def wordnet_characters() -> Dataset:
    def load() -> Splits:
        text = "".join(f"{sense.word}: {sense.definition}\n" for sense in corpora.wordnet())
        codes = np.maximum(np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int32) - 31, 0)
        return held_first(_windows(codes, CONTEXT), 2 * _HELD_TOKENS // CONTEXT)

    about = "WordNet's definitions; target the next character"
    return Dataset("wordnet", load, (CONTEXT,), ASCII_SYMBOLS, np.int32, about)


def webster_subwords(paragraphs: int) -> Dataset:
    def load() -> Splits:
        tokens = neox_tokens(corpora.webster()[:paragraphs], _SUBWORDS)
        return held_first(_windows(tokens, CONTEXT), _HELD_TOKENS // CONTEXT)

    about = f"Webster's dictionary; target the next of {_SUBWORDS:,} subwords"
    return Dataset("webster", load, (CONTEXT,), _SUBWORDS, np.int32, about)


def webster_after_jargon(paragraphs: int) -> Splits:
    """For Pythia. The old domain is prose such as it was trained on."""
    held = _HELD_TOKENS // 2 // CONTEXT
    new = held_first(_windows(neox_tokens(corpora.webster()[::-1][:paragraphs]), CONTEXT), held)
    old = _windows(neox_tokens(corpora.jargon()), CONTEXT)
    return new | {"old": {name: rows[:held] for name, rows in old.items()}}


def noun_categories(train_rows: int) -> Splits:
    """For BERT, which fills in the mask of `[MASK]: a definition` with the noun's category.

    The old domain is what it was trained to do: to fill in a word of an everyday sentence.
    """
    tokenizer, rng = bert_tokenizer(), np.random.RandomState(0)
    tokenizer.enable_truncation(_SENTENCE)
    tokenizer.enable_padding(length=_SENTENCE)

    def masked(texts: list[str], anywhere: bool) -> Arrays:
        x = np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)], np.int32)
        words = (x != BERT_PAD).sum(1) - 2
        place = np.arange(len(x)), 1 + rng.randint(words) if anywhere else 1
        y = x[place]
        x[place] = BERT_MASK
        return {"x": x, "y": y}

    senses = corpora.wordnet()
    nouns = [f"{sense.category}: {sense.definition}" for sense in senses if sense.category]
    sentences = [text for s in senses for text in s.examples if len(text.split()) >= _LEAST_WORDS]
    new = held_first(masked(nouns[: 2 * _HELD_ROWS + train_rows], anywhere=False), _HELD_ROWS)
    return new | {"old": masked(sentences[:_HELD_ROWS], anywhere=True)}
