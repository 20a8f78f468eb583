"""The dictionaries behind the text tasks. Each is read in one fixed, shuffled order."""

import functools
import re
from typing import NamedTuple, TypeVar

import numpy as np

from metaopt.tasks.real.sources import DebianData

T = TypeVar("T")

_GCIDE = DebianData(
    "dict-gcide_0.48.5+nmu2_all.deb", "a731e5db951f4e5cc16d55bc42736be0768ba8c5", "/usr/share/dictd"
)
_GCIDE_CHECKSUM = "802beb667e1fb666203e750f1faea60d5c202ac5430c2083c4180494609f10a7"
_JARGON = DebianData(
    "dict-jargon_4.4.7-3.1_all.deb", "e52cce28e509d3d8cd5f4ca32304be10b934e07a", "/usr/share/dictd"
)
_JARGON_CHECKSUM = "6c8118c277d0b00736d406d4941b77b69932d6ab125f7179ff88fe12939cc19e"
_FOLDOC = DebianData(
    "dict-foldoc_20230119-1_all.deb", "b2bde1b5adbc41b7dad4f920c2a466b3477e792f", "/usr/share/dictd"
)
_FOLDOC_CHECKSUM = "c2dfea8326f0adb810f3624a8c0de234134c927434fb74737275719b0085a1be"
_DING = DebianData(
    "trans-de-en_1.9-6_all.deb", "72c711ad89bff6de764306923b6d65ed49779bc2", "/usr/share/trans"
)
_DING_CHECKSUM = "34052c6021d09eadfee7a893a789204265954df70fe9c36d38fa00058d79d326"
_CMUDICT = DebianData(
    "festlex-cmu_2.4-2_all.deb",
    "9e714481c9eec5277a426c7f0aca1f18eab40558",
    "/usr/share/festival/dicts/cmu",
)
_CMUDICT_CHECKSUM = "3b211f3371e4b57ff14525f284623ff8e84add2656690e24c885d05b62426fb6"
_WORDNET = DebianData(
    "wordnet-base_1%3a3.0-37_all.deb",
    "78cc404951819f319f979e9b5d08db8304ce49b9",
    "/usr/share/wordnet",
)
_WORDNET_CHECKSUMS = {
    "noun": "fea17d2f9656611334eac790e5d69e47645fa180c4aa481fb4cd9b3520754ca2",
    "verb": "adcf43e35b581e8036d8b5a52d63d9cd3d3b4870b2720d3c03c799df44777bc2",
    "adj": "c89120dfc1f046ddff4a631bf9b7e9fa1a36b5e86565a23bf82dbe14f30b88a7",
}
# These are WordNet's lexicographer files of nouns, in the order of their numbers.
_NOUN_FILES = (
    "act animal artifact attribute body cognition communication event feeling food group location "
    "motive object person phenomenon plant possession process quantity relation shape state "
    "substance time"
)
NOUN_CATEGORIES = dict(enumerate(_NOUN_FILES.split(), start=4))
_LEAST_PROSE = 200  # characters: shorter paragraphs are headwords and cross-references


class Sense(NamedTuple):
    """One meaning of a word in WordNet."""

    word: str
    """The first word that has this meaning."""
    category: str | None
    """One of `NOUN_CATEGORIES`, if the word is a noun."""
    definition: str
    """The meaning in words."""
    examples: list[str]
    """Sentences that use the word."""


def shuffled(items: list[T]) -> list[T]:
    """The items in an order that is the same on every machine."""
    return [items[place] for place in np.random.RandomState(0).permutation(len(items))]


def _paragraphs(text: str) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


@functools.cache
def webster() -> list[str]:
    """GCIDE's paragraphs from Webster's of 1913. The rest include WordNet's, which are left out."""
    text = _GCIDE.read("gcide.dict.dz", _GCIDE_CHECKSUM).decode("latin-1")
    source = " [1913 Webster]"
    kept = [p for p in _paragraphs(text) if p.endswith(source) and "WordNet" not in p]
    return shuffled([paragraph.replace(source, "") for paragraph in kept])


@functools.cache
def jargon() -> list[str]:
    """The Jargon File's prose, which is modern and informal."""
    text = _JARGON.read("jargon.dict.dz", _JARGON_CHECKSUM).decode()
    return shuffled([p for p in _paragraphs(re.sub("[{}]", "", text)) if len(p) >= _LEAST_PROSE])


@functools.cache
def wordnet() -> list[Sense]:
    """The senses of WordNet's nouns, verbs and adjectives."""
    senses = []
    for part, checksum in _WORDNET_CHECKSUMS.items():
        for line in _WORDNET.read(f"data.{part}", checksum).decode().splitlines():
            if not line.startswith(" "):  # as the licence's lines do
                fields, gloss = line.split(" | ", 1)
                _, file, _, _, word, *_ = fields.split()
                definition = gloss.partition('"')[0].strip("; ")
                category, examples = NOUN_CATEGORIES.get(int(file)), re.findall('"(.*?)"', gloss)
                senses.append(Sense(word.replace("_", " "), category, definition, examples))
    return shuffled(senses)


@functools.cache
def foldoc() -> list[str]:
    """The Free On-line Dictionary of Computing's definitions, less those from the Jargon File."""
    text = _FOLDOC.read("foldoc.dict.dz", _FOLDOC_CHECKSUM).decode()
    entries = re.split(r"^(?:\S.*\n)+", re.sub("[{}]", "", text), flags=re.MULTILINE)
    definitions = dict.fromkeys(" ".join(entry.split()) for entry in entries)
    return shuffled([text for text in definitions if text and "Jargon File" not in text])


@functools.cache
def german() -> list[str]:
    """The German side of each entry of Ding, a German-English dictionary."""
    lines = _DING.read("de-en", _DING_CHECKSUM).decode().split("\n")
    return shuffled([line.partition(" :: ")[0] for line in lines if " :: " in line])


@functools.cache
def pronunciations() -> list[tuple[str, list[str]]]:
    """Each word of the CMU Pronouncing Dictionary, with the phonemes of its first entry."""
    text = _CMUDICT.read("cmudict-0.4.out", _CMUDICT_CHECKSUM).decode()
    words: dict[str, list[str]] = {}
    for word, syllables in re.findall(r'^\("([a-z]+)" \S+ (.*)', text, flags=re.MULTILINE):
        words.setdefault(word, re.findall("[a-z]+", syllables))
    return shuffled(list(words.items()))
