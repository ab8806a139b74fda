"""A ranked search: how well each source file matches a text, by BM25."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

from deepagents_rl.tools.summaries import source_first

_K1, _B = 1.2, 0.75
_NAME = re.compile(r"[A-Za-z_]\w++", re.ASCII)
_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_FILE = 1_000_000


class FileSearch:
    """The source files, searched for one issue. Tests and documents are left out, unless there is nothing else."""

    def __init__(self, issue: str, paths: Iterable[str], read: Callable[[str], bytes | None]) -> None:
        paths = sorted(paths)
        files = [path for path in paths if source_first(path) == 0] or paths
        self.texts = {path: (read(path) or b"")[:_LONGEST_FILE].decode(errors="replace") for path in files}
        self._query = _terms(issue)
        self._found, self._lengths = {}, {}
        for path, text in self.texts.items():
            terms, self._lengths[path] = _document(path, text)
            self._found[path] = {term: terms[term] for term in self._query.keys() & terms.keys()}
        holding = Counter(term for terms in self._found.values() for term in terms)
        self.rarity = {term: math.log(1 + (len(files) - n + 0.5) / (n + 0.5)) for term, n in holding.items()}
        """Of each of the issue's terms that some file holds, in lower case."""
        self._usual_length = max(sum(self._lengths.values()), 1) / max(len(files), 1)

    def best(self, count: int) -> list[str]:
        return sorted(self.texts, key=self.score, reverse=True)[:count]

    def score(self, path: str, passage: str | None = None) -> float:
        """For the whole issue, or for a passage of it."""
        query = self._query if passage is None else _terms(passage)
        damping = _K1 * (1 - _B + _B * self._lengths[path] / self._usual_length)
        return math.fsum(query[term] * self.rarity[term] * n / (n + damping) for term, n in self._found[path].items())


@lru_cache(maxsize=2048)  # most files are the same from one commit to the next
def _document(path: str, text: str) -> tuple[Counter[str], int]:
    terms = _terms(f"{path} {text}")
    return terms, terms.total()


def _terms(text: str) -> Counter[str]:
    terms = Counter[str]()
    for name, count in Counter(_NAME.findall(text)).items():
        for term in _terms_of_name(name):
            terms[term] = terms.get(term, 0) + count
    return terms


@lru_cache(maxsize=2**17)
def _terms_of_name(name: str) -> tuple[str, ...]:
    """A name counts whole, and as the words that it is made of."""
    return tuple(dict.fromkeys(part.lower() for part in (name, *_PART.findall(name))))
