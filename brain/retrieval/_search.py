"""Matches a query to passages: the terms that both are reduced to, and the ranking.

Passages are ranked by their words with BM25 and, if there is an embedder, by their meaning. The two
scores are fused, and then adjusted so that one document does not take all the places.

Terms work in any language. FTS5 only stems English, so other languages are also indexed by
fragments of words (character n-grams). A passage's terms are stored, so a change to `passage_terms`
is a change of the index's format.
"""

from __future__ import annotations

import heapq
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import filterfalse, islice
from sqlite3 import Connection
from typing import NamedTuple

from brain.retrieval._documents import Filter
from brain.retrieval._embeddings import Similarities

# Words that say little about a text's subject, but much about its language.


def _set(words: str) -> frozenset[str]:
    return frozenset(words.casefold().split())


_ENGLISH = _set("""
    a about am an and are as at be been being but by can could did do does for from had has have
    he her him his how i if in into is it its many me much my not of on or our s she should so t
    than that the their them there these they this those to was we were what when where which who
    whom whose why will with would you your
""")

# Question words are rare in documents, so the ranking would take them for the subject. None
# here is also an English word. Other small words are common, and so weigh little by themselves.
_ASKING = _set("""
    wer wen wem wessen wie wo wann warum wieso welche welcher welches welchen welchem viele
    qué quién quiénes cuál cuáles cuándo cuánto cuánta cuántos cuántas dónde cómo
    quel quelle quels quelles quoi combien pourquoi où quale quali quanto quanti quante perché
    quem qual quais quantos quantas onde welke hoeveel wanneer waarom câte câți când
    nedir hangi hangisi kaç kimdir nerede nasıl neden nào gì nhiêu đâu apa siapa berapa
    кто что где когда почему зачем сколько как какой какая какое какие каком какого какую каких
    каков какова каковы чем кем τι ποιος ποια ποιο ποιοι ποιες ποιον πότε πού πώς πόσο πόσα
    πόσοι πόσες ما ماذا متى أين كيف كم لماذا هل מה מי מתי איפה איך כמה למה איזה
    क्या कौन कब कहाँ कहां क्यों कैसे कितने कितना कितनी किस किसने
""")

STOP_WORDS = _ENGLISH | _ASKING
"""Words too common to search for, such as "the" and "what"."""

# What tells English from other languages in Latin letters.
ENGLISH_SIGNS = _set("""
    the and with that this from what which who how when where why does did are were have been
    they their you your it its would should there has of
""")
FOREIGN_SIGNS = _set("""
    der die das den dem des ein eine einen einem einer und ist sind nicht mit von zu auf im wird
    werden wurde sich ich wir auch bei nach aus el la los las del una un y que por para con es
    se en le les du une et est sont dans sur pour avec au aux il di che della nel sono gli da um
    uma em na het een van zijn niet voor op och att av som og er til af ett bir ve bu ile olarak
    ja oli ei ovat jest nie ze az egy yang dan untuk dengan adalah cu din pe
""")


_POOL = 50  # candidates beyond those asked for, from each ranking
_MANY = 10  # documents: enough that the worst match among them is a matter of chance
_MOST_TERMS = 300
_RARE = 200  # passages. Of too many terms, those in fewer are quick to count
_MOST_REPEATS = 5  # the most times that a word counts, if the query repeats it
_FTS5_LEAST_IDF = 1e-6  # its weight for a word that half of the passages have, or more
_COMMON_IDF = math.log(2)  # FTS5's weight for a word in a third of them, and Lucene's for half
_WORDS_WEIGHT = 1.5  # against 1 for meaning, if the best passage has all the words of the query
# The share of its score that a document's best passage keeps, then its second, and so on.
_DECAY = (1.0, 0.9, 0.75, 0.55, 0.4)


class _Match(NamedTuple):
    """An FTS5 query, the factor for its scores, and the most that it can then add to a passage."""

    most: float
    factor: float
    query: str


def rank(
    db: Connection, query: str, near: Similarities | None, where: Filter, top_k: int
) -> list[tuple[int, float]]:
    """The best passages' keys and scores. `near` is None if there is no search by meaning."""
    terms, k1 = _query_terms(query), _k1(query)
    matches = _matches(db, terms)
    size = min(top_k, 2**40) + _POOL
    words: dict[int, float] = {}
    meaning: dict[int, float] = {}
    documents: dict[int, int] = {}
    # A few long documents may fill the pool of candidates. Then search again without them.
    for _ in range(min(top_k, len(_DECAY))):
        seen = set(documents.values())
        by_words = _by_words(db, matches, k1, where, seen, size)
        by_meaning = _by_meaning(db, near, seen, size) if near else {}
        words |= by_words
        meaning |= by_meaning
        documents |= _documents_of(db, by_words | by_meaning)
        if max(len(by_words), len(by_meaning)) < size or len(set(documents.values())) >= top_k:
            break
    if not near or not meaning:
        return _diversified(words, documents)[:top_k]
    # Some models find all texts similar, so the worst match of many serves as the zero.
    chance = min(meaning.values()) if len({documents[key] for key in meaning}) >= _MANY else 0.0
    meaning = {key: max(near.of(key) - chance, 0.0) for key in documents}
    weight = _WORDS_WEIGHT * _coverage(db, list(terms), words)
    return _diversified(_fused(words, weight, meaning), documents)[:top_k]


def _k1(query: str) -> float:
    """BM25's k1, within its usual range. The higher, the more a word's repeats in a passage count.

    A short question needs each of its words. A long one has a subject, which a good match repeats.
    """
    return min(max(len(query.split()) / 10, 1.2), 2.0)


def _matches(db: Connection, terms: Counter[str]) -> list[_Match]:
    """FTS5 queries for the terms, one for each factor, the weightiest first.

    The factors count a term's repeats, and raise a common term's weight (IDF) to Lucene's, up to
    `_COMMON_IDF`. FTS5 all but ignores such terms, though in a small index, or one on a single
    subject, they are much of a question.
    """
    total = db.execute("SELECT count(*) FROM passages").fetchone()[0]
    # Each term costs time, so of many, keep the rarest that occur at all.
    counts = _counts(db, terms, _RARE) if len(terms) > _MOST_TERMS else {}
    if sum(count < _RARE for count in counts.values()) < _MOST_TERMS:
        counts = _counts(db, terms)
    rarest = sorted(counts, key=counts.__getitem__)[:_MOST_TERMS]
    odds = {term: (total - counts[term] + 0.5) / (counts[term] + 0.5) for term in rarest}
    idfs = {term: max(math.log(odds[term]), _FTS5_LEAST_IDF) for term in rarest}
    # With common terms alone the scores stay tiny, which tells `RAGAgent` not to cut hits by them.
    scale = 1.0 if any(idf > _COMMON_IDF for idf in idfs.values()) else _FTS5_LEAST_IDF
    groups: dict[float, list[str]] = {}
    for term, idf in idfs.items():
        least = min(math.log(1 + odds[term]), _COMMON_IDF)
        factor = scale * min(terms[term], _MOST_REPEATS) * max(least / idf, 1)
        groups.setdefault(factor, []).append(term)
    matches = []
    for factor, group in groups.items():
        most = 2.2 * factor * sum(idfs[term] for term in group)  # FTS5's k1 + 1
        matches.append(_Match(most, factor, " OR ".join(f'"{term}"' for term in group)))
    return sorted(matches, reverse=True)


def _counts(db: Connection, terms: Iterable[str], most: int | None = None) -> dict[str, int]:
    """For each term that occurs, how many passages have it, counting no further than `most`."""
    rows = "words(?)" if most is None else f"(SELECT 1 FROM words(?) LIMIT {most})"
    query = f"SELECT count(*) FROM {rows}"
    return {term: n for term in terms if (n := db.execute(query, (f'"{term}"',)).fetchone()[0])}


def _list(keys: Iterable[int]) -> str:
    """Keys to write into SQL, since there may be more than SQLite can bind."""
    return ", ".join(map(str, keys))


def _passages_of(documents: Collection[int]) -> str:
    return f"SELECT key FROM passages WHERE document IN ({_list(documents)})"


def _by_words(
    db: Connection, matches: list[_Match], k1: float, where: Filter, without: set[int], size: int
) -> dict[int, float]:
    """The BM25 scores of the best `size` passages, outside the documents in `without`."""
    # The "+" stops SQLite from running the whole match again for each allowed row.
    allowed = where.allows("+words.rowid")
    if without:
        allowed += f" AND +words.rowid NOT IN ({_passages_of(without)})"
    score = f"-bm25(words, {1.2 / k1})"  # FTS5's k1 is 1.2, and a column's weight divides it
    limit = f"ORDER BY part DESC, rowid LIMIT {size}" if len(matches) == 1 else ""
    scores: dict[int, float] = {}
    for place, match in enumerate(matches):
        # Once the remaining terms cannot lift a new passage among the best, score only those that
        # can still get there. This is MaxScore, and it saves most of the work for common terms.
        rest = sum(each.most for each in matches[place:])
        if len(scores) >= size and (least := heapq.nlargest(size, scores.values())[-1] - rest) > 0:
            scores = {key: value for key, value in scores.items() if value >= least}
            allowed = f"+words.rowid IN ({_list(scores)})"
        query = f"SELECT rowid, ? * {score} AS part FROM words(?) WHERE {allowed} {limit}"
        for key, part in db.execute(query, (match.factor, match.query)):
            scores[key] = scores.get(key, 0.0) + part
    return dict(heapq.nlargest(size, sorted(scores.items()), key=lambda pair: pair[1]))


def _by_meaning(
    db: Connection, near: Similarities, without: set[int], size: int
) -> dict[int, float]:
    """The cosines of the nearest `size` passages, outside the documents in `without`."""
    skipped = {key for (key,) in db.execute(_passages_of(without))}
    keys = (key for key in near.best(size + len(skipped)) if key not in skipped)
    return {key: near.of(key) for key in islice(keys, size) if near.of(key) > 0}


def _documents_of(db: Connection, passages: Collection[int]) -> dict[int, int]:
    return dict(db.execute(f"SELECT key, document FROM passages WHERE key IN ({_list(passages)})"))


def _coverage(db: Connection, terms: list[str], words: dict[int, float]) -> float:
    """The share of the query's terms that its best match has.

    It weighs the ranking by words, since a match on one chance word deserves little trust.
    """
    if not words:
        return 0.0
    best, terms = max(words, key=words.__getitem__), terms[:_MOST_TERMS]
    query = "SELECT count(*) FROM words(?) WHERE rowid = ?"
    found = {term for term in terms if db.execute(query, (f'"{term}"', best)).fetchone()[0]}
    return len(found) / max(1, sum(term in found or not _is_fragment(term) for term in terms))


def _fused(words: dict[int, float], weight: float, meaning: dict[int, float]) -> dict[int, float]:
    """A weighted mean of both scores, each scaled so that its best is 1.

    Unlike a fusion of ranks, this lets a clear winner of one ranking beat the other's guesses.
    """
    best, nearest = max(words.values(), default=1.0), max(meaning.values())
    return {
        key: (weight * words.get(key, 0.0) / best + (near / nearest if nearest else 1.0))
        / (weight + 1)
        for key, near in meaning.items()
    }


def _diversified(scores: dict[int, float], documents: dict[int, int]) -> list[tuple[int, float]]:
    """Best first, with each further passage of a document counting for less."""
    taken: Counter[int] = Counter()
    spread = []
    for key in sorted(scores, key=lambda key: (-scores[key], key)):
        spread.append((key, scores[key] * _DECAY[min(taken[documents[key]], len(_DECAY) - 1)]))
        taken[documents[key]] += 1
    return sorted(spread, key=lambda pair: -pair[1])


_QUERY_END = 10_000  # how many characters from each end of a long query are used
_LONGEST_WORD = 40  # a longer one is a hash or the like: its fragments mean nothing

_HAN = "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_KANA = "\u3040-\u30ff"
_HANGUL = "\uac00-\ud7af"
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer
_RUN = re.compile(
    f"[{_HAN}{_KANA}]+|[{_HANGUL}]+|[{_UNSPACED}]+|[^ {_HAN}{_KANA}{_HANGUL}{_UNSPACED}]+"
)
# Scripts without spaces between words are indexed by pairs or triples of characters.
_PAIRED = re.compile(f"[{_HAN}{_KANA}{_HANGUL}]")
_IDEOGRAPH = re.compile(f"[{_HAN}]")
_SYLLABLE = re.compile(f"[{_HANGUL}]")
_TRIPLED = re.compile(f"[{_UNSPACED}]")
_SEMITIC = re.compile("[\u0590-\u06ff\u1200-\u137f]")
_ARABIC_ARTICLE = re.compile("^(?:[وفبك]?ال|لل)(?=..)")

_ASCII_WORD = re.compile("[a-z0-9]+")
_SIGNED = re.compile(r"(?:\+\+|#)(?<=\b[A-Za-z]\+\+)|#(?<=\b[A-Za-z]#)")  # the end of c++ or C#
# The parts of a camelCase name are indexed too.
_HUMP = re.compile("[A-Z](?<=[a-z][A-Z])")
_CAMEL = re.compile(r"\b\w*?[a-z][A-Z]\w*")
_CAMEL_PART = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_BROKEN = re.compile(r"\b(\w+)-\n(\w+)")  # a word hyphenated at the end of a line
_CAPITALS = re.compile(r"\b[A-Z]{2,}\b")
_FUSING = re.compile("[¼-¾⅐-⅞™℠®]")  # NFKC would fuse these with the word before
# Accents, and the vowel marks that Hebrew, Arabic and Hindi writers may leave out.
_OPTIONAL_MARK = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0670\u093c]")
_SAME_LETTER = str.maketrans(
    {"æ": "ae", "œ": "oe", **dict(zip("ıłøđħىیکةٱךםןףץँ", "ilodhييكهاכמנפצं", strict=True))}
)


class _Characters(dict[int, str]):
    """A table for `str.translate` that leaves only words and spaces."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        kind = unicodedata.category(character)
        if kind == "Nd":
            character = str(unicodedata.digit(character))
        elif (kind == "Cf" and code != 0x200B) or code == 0x640 or 0xFE00 <= code <= 0xFE0F:
            character = ""  # soft hyphens, joiners, Arabic stretching, glyph variants
        elif kind[0] not in "LMN":
            character = " "
        self[code] = character
        return character


_CHARACTERS = _Characters()


def passage_terms(text: str) -> str:
    """The text to index for a passage.

    First come its words in order, so that a phrase can match. Then come the other forms by which it
    may be found, such as fragments and the parts of names.
    """
    words = _words(text)
    extra = _names_with_signs(text)
    if _HUMP.search(text):
        extra += (part for name in _CAMEL.findall(text) for part in _CAMEL_PART.findall(name))
    if "-\n" in text:
        extra += (word for parts in _BROKEN.findall(text) for word in _words("".join(parts)))
    foreign = _foreignness(words) > 0
    if text.isascii() and not foreign:
        return " ".join(words + extra)
    extra += (run[i : i + 2] for run in words if _TRIPLED.match(run) for i in range(len(run) - 1))
    return " ".join([*map(_folded, words), *extra, *_variants(words, foreign)])


def _query_terms(query: str) -> Counter[str]:
    """The terms, or phrases, of which a passage must have at least one, and how often each came."""
    if len(query) > 2 * _QUERY_END:  # the question is at one end of a pasted text
        query = f"{query[:_QUERY_END]} {query[-_QUERY_END:]}"
    words = _words(query)
    # "WHO" and "US" are names, but "AND" and "OR" are a habit from other search boxes.
    names = set() if query.isupper() else set(_CAPITALS.findall(query)) - {"AND", "OR", "NOT"}
    keywords = [word for word in words if word not in STOP_WORDS or word.upper() in names]
    if not keywords:
        plain = [_folded(word) for word in words]
        return Counter(dict.fromkeys([" ".join(plain[:32]), *plain] if plain else [], 1))
    foreignness = _foreignness(words)
    variants = [*_variants(keywords, foreignness > 0), *(() if foreignness else _stems(keywords))]
    # Different words share fragments and single characters, so their repeats are no emphasis.
    others = {
        term: 1 if _is_fragment(term) or len(term) == 1 else times
        for term, times in Counter(variants).items()
    }
    terms = Counter([*map(_folded, keywords), *_names_with_signs(query)])
    terms |= Counter(others)
    return terms


def _words(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    text = unicodedata.normalize("NFKC", _FUSING.sub(" ", text)).replace("İ", "i").casefold()
    return _RUN.findall(unicodedata.normalize("NFC", text).translate(_CHARACTERS))


def _names_with_signs(text: str) -> list[str]:
    """Names such as `c++` and `c#`, whose signs `_words` drops."""
    return [text[sign.start() - 1 : sign.end()].lower() for sign in _SIGNED.finditer(text)]


def _folded(word: str) -> str:
    """A word without its accents, and with one form for letters that people interchange."""
    if word.isascii():
        return word
    bare = _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", bare).translate(_SAME_LETTER) or word


def _foreignness(words: list[str]) -> int:
    """Above 0 if the Latin letters here are likely not English, below 0 if they likely are."""
    distinct = set(words)  # "Los Angeles" five times is not Spanish
    accented = sum(map(_latin, filterfalse(str.isascii, distinct)))
    return accented + len(distinct & FOREIGN_SIGNS) - 3 * len(distinct & ENGLISH_SIGNS)


def _latin(word: str) -> bool:
    return word[0] < "\u0370" or "\u1e00" <= word[0] <= "\u1eff"


def _variants(words: Iterable[str], foreign: bool) -> Iterator[str]:
    """Fragments, which stand in for a stemmer or a word splitter in every other language."""
    for word in words:
        if word.isascii() and not foreign:
            continue
        if _PAIRED.match(word):
            yield from _ngrams(word, 2)
            # A Korean noun of one syllable comes with a particle attached.
            yield from word[0] if _SYLLABLE.match(word) else _IDEOGRAPH.findall(word)
        elif _TRIPLED.match(word):
            yield from _ngrams(word, 3)
        else:
            folded = _folded(word)
            if folded != word:
                yield word  # in Vietnamese, the accents alone tell many words apart
            if _inflects(folded) and (foreign or not _latin(folded)):
                width = 3 if _SEMITIC.match(folded) else 4
                stem = _ARABIC_ARTICLE.sub("", folded)
                # The "~" keeps fragments apart from words, and from the stemmer.
                yield from (f"{gram}~" for gram in _ngrams(f"_{stem}_", width))


def _stems(words: Iterable[str]) -> Iterator[str]:
    """For a query of unknown language: each word's beginning, as one phrase of fragments.

    Loose fragments would let "brain" find a French "train" ahead of an English "brain".
    """
    for word in map(_folded, words):
        if _latin(word) and _inflects(word):
            stem = word[: min(max(4, len(word) - 2), 6)].rjust(4, "_")
            yield " ".join(f"{gram}~" for gram in _ngrams(stem, 4))


def _is_fragment(term: str) -> bool:
    return term.endswith("~")


def _inflects(word: str) -> bool:
    return 2 < len(word) <= _LONGEST_WORD and not any(map(str.isdigit, word))


def _ngrams(text: str, width: int) -> Iterator[str]:
    return (text[start : start + width] for start in range(len(text) - width + 1))
