"""The rows of tokens on which the text tasks train."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from metaopt.tasks.datasets import ASCII_SYMBOLS, Arrays, Dataset, Splits
from metaopt.tasks.real import corpora
from metaopt.tasks.real.sources import HubFile, library

CONTEXT = 32
_SUBWORDS = 3072
_SENTENCE = 24  # tokens, with BERT's special ones
_HELD_TOKENS = 2**14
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
_GPT2_TOKENIZER = HubFile(
    "distilbert/distilgpt2",
    "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "tokenizer.json",
    "8414cab924d8b9b33013f0d221c5862f365ee9be39c5c2bfae8a5a9e970478a6",
)
BERT_PAD, BERT_MASK = 0, 103
SUBJECTS = 16
LETTERS, PHONEMES = 27, 42  # each with padding; the phonemes also with an end
SPELLING = 12  # letters or phonemes
_NOUN_LETTERS = 16
_LATIN_1 = 256


def neox_tokens(paragraphs: Sequence[str], vocabulary: int | None = None) -> np.ndarray:
    """The text in GPT-NeoX's subwords, or in as many of the first of them as fit `vocabulary`."""
    stored = json.loads(_NEOX_TOKENIZER.read())
    if vocabulary:
        model = stored["model"]
        model["vocab"] = {piece: n for piece, n in model["vocab"].items() if n < vocabulary}
        model["merges"] = [m for m in model["merges"] if m.replace(" ", "") in model["vocab"]]
        stored["added_tokens"] = []
    return _subwords(json.dumps(stored), paragraphs)


def gpt2_tokens(paragraphs: Sequence[str]) -> np.ndarray:
    """The text in GPT-2's subwords."""
    return _subwords(_GPT2_TOKENIZER.read().decode(), paragraphs)


def _subwords(stored: str, paragraphs: Sequence[str]) -> np.ndarray:
    tokenizer = library("tokenizers").Tokenizer.from_str(stored)
    encoded = tokenizer.encode_batch([f"{paragraph}\n" for paragraph in paragraphs])
    return np.concatenate([encoding.ids for encoding in encoded]).astype(np.int32)


def ascii_codes(lines: Iterable[str]) -> np.ndarray:
    """The text as numbers below `ASCII_SYMBOLS`. A line break is 0, and other scripts are `?`."""
    codes = np.frombuffer("".join(f"{line}\n" for line in lines).encode("ascii", "replace"), "u1")
    return np.maximum(codes.astype(np.int32) - 31, 0)


def padded(rows: Iterable[Collection[int]], length: int) -> np.ndarray:
    """The rows as one array, each filled up to `length` with zeros."""
    return np.array([[*row, *[0] * (length - len(row))] for row in rows], np.int32)


def bert_tokenizer() -> Any:
    """The tokenizer of BERT, which DistilBERT and MiniLM share."""
    pieces = _BERT_VOCABULARY.read().decode().split("\n")[:-1]
    return library("tokenizers").BertWordPieceTokenizer({p: n for n, p in enumerate(pieces)})


def _sentences(texts: list[str]) -> np.ndarray:
    tokenizer = bert_tokenizer()
    tokenizer.enable_truncation(_SENTENCE)
    return padded((encoding.ids for encoding in tokenizer.encode_batch(texts)), _SENTENCE)


def _windows(tokens: np.ndarray, length: int) -> Arrays:
    rows = tokens[: len(tokens) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return {"x": rows[:, :-1], "y": rows[:, 1:]}


def held_first(arrays: Arrays, held: int, train: int | None = None) -> Splits:
    """Validation and test rows come first, so that they are the same whatever is trained on."""
    places = {"train": slice(2 * held, train and 2 * held + train)}
    places |= {"valid": slice(held), "test": slice(held, 2 * held)}
    return {split: {k: x[rows] for k, x in arrays.items()} for split, rows in places.items()}


def wordnet_characters() -> Dataset:
    """Each line is a word and its definition."""

    def load() -> Splits:
        codes = ascii_codes(f"{sense.word}: {sense.definition}" for sense in corpora.wordnet())
        return held_first(_windows(codes, CONTEXT), 2 * _HELD_TOKENS // CONTEXT)

    about = "WordNet's definitions; target the next character"
    return Dataset("wordnet", load, (CONTEXT,), ASCII_SYMBOLS, np.int32, about)


def webster_subwords(paragraphs: int) -> Dataset:
    """The first `paragraphs` of Webster's dictionary, in a small vocabulary of subwords."""

    def load() -> Splits:
        tokens = neox_tokens(corpora.webster()[:paragraphs], _SUBWORDS)
        return held_first(_windows(tokens, CONTEXT), _HELD_TOKENS // CONTEXT)

    about = f"Webster's dictionary; target the next of {_SUBWORDS:,} subwords"
    return Dataset("webster", load, (CONTEXT,), _SUBWORDS, np.int32, about)


def webster_after_jargon(
    paragraphs: int, tokens: Callable[[Sequence[str]], np.ndarray] = neox_tokens, held: int = 256
) -> Splits:
    """The rows for a published language model. Its old domain is modern prose."""
    new = held_first(_windows(tokens(corpora.webster()[::-1][:paragraphs]), CONTEXT), held)
    old = _windows(tokens(corpora.jargon()), CONTEXT)
    return new | {"old": {name: rows[:held] for name, rows in old.items()}}


def noun_categories(train_rows: int, held: int = 1024) -> Splits:
    """The rows for BERT, which completes `[MASK]: a definition` with the noun's category.

    The old domain is what it was trained to do: to fill in a word of an everyday sentence.
    """
    rng = np.random.RandomState(0)

    def masked(texts: list[str], anywhere: bool) -> Arrays:
        x = _sentences(texts)
        words = (x != BERT_PAD).sum(1) - 2
        place = np.arange(len(x)), 1 + rng.randint(words) if anywhere else 1
        y = x[place]
        x[place] = BERT_MASK
        return {"x": x, "y": y}

    senses = corpora.wordnet()
    nouns = [f"{sense.category}: {sense.definition}" for sense in senses if sense.category]
    sentences = [text for s in senses for text in s.examples if len(text.split()) >= _LEAST_WORDS]
    new = held_first(masked(nouns[: 2 * held + train_rows], anywhere=False), held)
    return new | {"old": masked(sentences[:held], anywhere=True)}


def webster_characters() -> dict[str, np.ndarray]:
    """Webster's dictionary as one stream of characters for each split."""
    codes = ascii_codes(corpora.webster()).astype(np.int8)
    return {split: rows["x"] for split, rows in held_first({"x": codes}, 2 * _HELD_TOKENS).items()}


def foldoc_characters(length: int) -> Dataset:
    """Each line is the definition of a term of computing."""

    def load() -> Splits:
        windows = _windows(ascii_codes(corpora.foldoc()), length)
        return held_first(windows, 4 * _HELD_TOKENS // length)

    about = "FOLDOC's definitions; target the next character"
    return Dataset("foldoc", load, (length,), ASCII_SYMBOLS, np.int32, about)


def foldoc_subjects() -> Splits:
    """The definitions that have one of the commonest subject tags, which is cut off as a label."""
    matches = (re.fullmatch(r"<([a-z ]+)> (.*)", text) for text in corpora.foldoc())
    tagged = [match.groups() for match in matches if match]
    subjects = [tag for tag, _ in Counter(tag for tag, _ in tagged).most_common(SUBJECTS)]
    texts = {text: subjects.index(tag) for tag, text in tagged if tag in subjects}
    return held_first({"x": _sentences(list(texts)), "y": np.fromiter(texts.values(), "i4")}, 512)


def german_characters(length: int) -> Dataset:
    """Each line is the German side of a dictionary's entry, in Latin-1."""

    def load() -> Splits:
        text = "\n".join(corpora.german()).encode("latin-1", "replace")
        windows = _windows(np.frombuffer(text, np.uint8).astype(np.int32), length)
        return held_first(windows, 4 * _HELD_TOKENS // length)

    about = "German words and phrases; target the next character"
    return Dataset("ding", load, (length,), _LATIN_1, np.int32, about)


def german_genders(train_rows: int) -> Dataset:
    """The nouns are spelt backwards, since their ending says most about their gender."""

    def load() -> Splits:
        matches = (re.match(r"([A-ZÄÖÜ][a-zäöüß]+) \{([mfn])\}", line) for line in corpora.german())
        genders = {match[1]: "mfn".index(match[2]) for match in matches if match}
        endings = {noun.encode("latin-1")[::-1][:_NOUN_LETTERS]: y for noun, y in genders.items()}
        arrays = {"x": padded(endings, _NOUN_LETTERS), "y": np.fromiter(endings.values(), "i4")}
        return held_first(arrays, 4096, train_rows)

    about = "the letters of a German noun; target its gender"
    return Dataset("ding", load, (_NOUN_LETTERS,), 3, np.int32, about)


def pronunciations() -> Dataset:
    """An input holds a word's letters and the phonemes so far. Phoneme 1 starts and ends a word."""

    def load() -> Splits:
        words = [(w, p) for w, p in corpora.pronunciations() if len(w) <= SPELLING > len(p)]
        known = sorted({phoneme for _, phonemes in words for phoneme in phonemes})
        numbers = {phoneme: number for number, phoneme in enumerate(known, start=2)}
        letters = padded(([ord(c) - ord("a") + 1 for c in word] for word, _ in words), SPELLING)
        sounds = padded(([1, *(numbers[p] for p in said), 1] for _, said in words), SPELLING + 1)
        return held_first({"x": np.stack([letters, sounds[:, :-1]], 1), "y": sounds[:, 1:]}, 4096)

    about = "an English word's letters; target its phonemes"
    return Dataset("cmudict", load, (2, SPELLING), PHONEMES, np.int32, about)
