"""Three dictionaries, as plain text. Each is in one fixed, shuffled order."""

import functools
import re
from typing import NamedTuple, TypeVar

import numpy as np

from metaopt.tasks.real.sources import DebianData

T = TypeVar("T")

_GCIDE = DebianData("dict-gcide", "/usr/share/dictd")
_GCIDE_CHECKSUM = "802beb667e1fb666203e750f1faea60d5c202ac5430c2083c4180494609f10a7"
_JARGON = DebianData("dict-jargon", "/usr/share/dictd")
_JARGON_CHECKSUM = "6c8118c277d0b00736d406d4941b77b69932d6ab125f7179ff88fe12939cc19e"
_WORDNET = DebianData("wordnet-base", "/usr/share/wordnet")
_WORDNET_CHECKSUMS = {
    "noun": "fea17d2f9656611334eac790e5d69e47645fa180c4aa481fb4cd9b3520754ca2",
    "verb": "adcf43e35b581e8036d8b5a52d63d9cd3d3b4870b2720d3c03c799df44777bc2",
    "adj": "c89120dfc1f046ddff4a631bf9b7e9fa1a36b5e86565a23bf82dbe14f30b88a7",
}
# WordNet's lexicographer files of nouns, by number.
_NOUN_FILES = (
    "act animal artifact attribute body cognition communication event feeling food group location "
    "motive object person phenomenon plant possession process quantity relation shape state "
    "substance time"
)
NOUN_CATEGORIES = dict(enumerate(_NOUN_FILES.split(), start=4))
_LEAST_PROSE = 200  # characters: shorter paragraphs are headwords and cross-references


class Sense(NamedTuple):
    word: str
    category: str | None
    """For a noun: one of `NOUN_CATEGORIES`."""
    definition: str
    examples: list[str]


def _shuffled(items: list[T]) -> list[T]:
    return [items[place] for place in np.random.RandomState(0).permutation(len(items))]


def _paragraphs(text: str) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


@functools.cache
def webster() -> list[str]:
    """GCIDE's paragraphs from Webster's of 1913. The rest include WordNet's, which are left out."""
    text = _GCIDE.read("gcide.dict.dz", _GCIDE_CHECKSUM).decode("latin-1")
    source = " [1913 Webster]"
    kept = [p for p in _paragraphs(text) if p.endswith(source) and "WordNet" not in p]
    return _shuffled([paragraph.replace(source, "") for paragraph in kept])


@functools.cache
def jargon() -> list[str]:
    """The Jargon File's prose, which is modern and informal."""
    text = _JARGON.read("jargon.dict.dz", _JARGON_CHECKSUM).decode()
    return _shuffled([p for p in _paragraphs(re.sub("[{}]", "", text)) if len(p) >= _LEAST_PROSE])


@functools.cache
def wordnet() -> list[Sense]:
    senses = []
    for part, checksum in _WORDNET_CHECKSUMS.items():
        for line in _WORDNET.read(f"data.{part}", checksum).decode().splitlines():
            if not line.startswith(" "):  # as the licence's lines do
                fields, gloss = line.split(" | ", 1)
                _, file, _, _, word, *_ = fields.split()
                definition = gloss.partition('"')[0].strip("; ")
                category, examples = NOUN_CATEGORIES.get(int(file)), re.findall('"(.*?)"', gloss)
                senses.append(Sense(word.replace("_", " "), category, definition, examples))
    return _shuffled(senses)
