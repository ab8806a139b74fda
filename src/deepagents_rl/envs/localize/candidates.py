"""The files that match an issue best, each with the clues that tie it to the issue."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from deepagents_rl.cache import build_once, cache_dir, digest
from deepagents_rl.envs.code.ranking import FileSearch
from deepagents_rl.records import Record
from deepagents_rl.sandbox.host.baseline import Baseline
from deepagents_rl.tools.editing import encodable
from deepagents_rl.tools.summaries import defined_names

_NAMES_SHOWN = 3
_MOST_DEFINERS = 3
"""A name that more files define, such as `run`, points at none of them."""
_LEAST_RARITY = 1.5
"""Of a name that is a plain word. Below it, the word is in over a fifth of the files."""
_LOOKS_LIKE_CODE = re.compile(r"_|[a-z][A-Z]|\d")


class CandidateFile(Record):
    """A file that the search found."""

    path: str
    named: bool = False
    """The issue gives its path or its module."""
    in_title: bool = False
    """Its name is a word of the issue's first line."""
    fits_title: bool = False
    """It matches that line best of the candidates."""
    names: tuple[str, ...] = ()
    """Its classes and functions that the issue mentions: first those in the title, then the rarest."""

    @property
    def clues(self) -> int:
        return self.named + self.in_title + self.fits_title + len(self.names)

    def __str__(self) -> str:
        """The clues come first, so that a model has read them by the time it reads the path."""
        signs = {"named": self.named, "in title": self.in_title, "fits title": self.fits_title}
        clues = [*filter(signs.get, signs), *(f"defines {name}" for name in self.names)]
        return f"[{', '.join(clues)}] {self.path}"


_STORED = TypeAdapter(tuple[CandidateFile, ...])


def find_candidates(issue: str, search: FileSearch, count: int) -> tuple[CandidateFile, ...]:
    """In the search's order."""
    title, best = issue.strip().partition("\n")[0], search.best(count)
    words, title_words = set(re.findall(r"\w+", issue)), set(re.findall(r"\w+", title))
    defined = {path: words & _defined(text) for path, text in search.texts.items()}
    definers = Counter(name for names in defined.values() for name in names)
    fit = {path: search.score(path, title) for path in best}

    def rarity(name: str) -> float:
        return search.rarity.get(name.lower(), 0.0)

    def is_telling(name: str) -> bool:
        is_special = _LOOKS_LIKE_CODE.search(name) or rarity(name) > _LEAST_RARITY
        return bool(is_special) and definers[name] <= _MOST_DEFINERS and not name.startswith("__")

    def candidate(path: str) -> CandidateFile:
        module = re.sub(r"(/__init__)?\.\w+$", "", path).split("/")
        spellings = ["/".join(path.split("/")[-2:]), *[".".join(module[-2:])] * (len(module) > 1)]
        names = sorted(filter(is_telling, defined[path]), key=lambda n: (n not in title_words, -rarity(n), n))
        return CandidateFile(
            path=encodable(path),
            named=any(re.search(rf"\b{re.escape(text)}\b", issue.replace("\\", "/")) for text in spellings),
            in_title=module[-1].strip("_").lower() in map(str.lower, title_words),
            fits_title=0 < fit[path] == max(fit.values()),
            names=tuple(names[:_NAMES_SHOWN]),
        )

    return tuple(map(candidate, best))


def cached_candidates(issue: str, source: Baseline, count: int) -> tuple[CandidateFile, ...]:
    """A search takes seconds in a large repository, and every episode of a task needs the same one."""

    def write(folder: Path) -> None:
        found = find_candidates(issue, FileSearch(issue, source.files(), source.read), count)
        (folder / "candidates.json").write_bytes(_STORED.dump_json(found))

    folder = cache_dir() / "candidates-v1" / digest(issue, source.source.root.name, source.key, count)
    return _STORED.validate_json((build_once(folder, write) / "candidates.json").read_bytes())


@lru_cache(maxsize=2048)
def _defined(text: str) -> frozenset[str]:
    return frozenset(defined_names(text))
