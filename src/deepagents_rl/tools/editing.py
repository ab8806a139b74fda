"""Reading and editing text so that the bytes which an edit does not touch stay as they are."""

import codecs
import difflib
import re
import tokenize
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress

from deepagents_rl.tools.paths import Mistake

MAX_FILE_BYTES = 8 * 2**20
_MAX_COMPILED_BYTES = 2**20
_MAX_HINT_LINES = 20_000
_HEAD = 1000
"""Characters in which a declaration of the encoding is looked for."""


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]


def decode(data: bytes) -> tuple[str, str]:
    """The text, and the encoding that gives the same bytes back: the declared one, or UTF-8, or else Latin-1."""
    first = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else _declared(data[:_HEAD].decode("latin-1"))
    for encoding in filter(None, (first, "utf-8")):
        with suppress(UnicodeError):
            if (text := data.decode(encoding)).encode(encoding) == data:
                return text, encoding
    return data.decode("latin-1"), "latin-1"


def encoding_after(text: str, edited: str, encoding: str) -> str:
    """The encoding for an edited text. It changes only with the file's declaration."""
    declared = _declared(edited)
    return encoding if encoding == "utf-8-sig" or declared == _declared(text) else declared or "utf-8"


def _declared(text: str) -> str | None:
    """The encoding that a comment such as `# coding: gbk` names, if Python could read a source in it."""
    if "coding" not in (head := text[:_HEAD]):
        return None
    # tokenize refuses a first line that is not UTF-8, though the second may declare it.
    lines = iter(head.encode("ascii", errors="replace").splitlines(keepends=True))
    with suppress(SyntaxError, LookupError, UnicodeError):
        encoding, read = tokenize.detect_encoding(lines.__next__)
        keeps_ascii = "# a\n".encode(encoding, errors="backslashreplace") == b"# a\n"
        if keeps_ascii and re.search(rb"#.*coding[:=]", b"".join(read)):
            return encoding
    return None


def encodable(text: str) -> str:
    """Without the lone surrogates that stand for undecodable bytes, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()


def split_lines(text: str) -> list[str]:
    """Lines as git counts them: a form feed ends none."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def rewrite(old: bytes, content: str) -> bytes:
    """New content for a file, in the line ends that it had, and in the encoding that it declares or else had."""
    text, encoding = ("", "utf-8") if is_binary(old) else decode(old)
    if encoding != "utf-8-sig":
        encoding = _declared(content) or encoding_after(text, content, encoding)
    if encoding == "latin-1" and max(content, default="") > "\xff":
        encoding = "utf-8"
    return _encode(_with_crlf(content) if _mostly_crlf(text) else content, encoding)


def replace(data: bytes, old: str, new: str, everywhere: bool) -> tuple[bytes, int]:
    """The edited file, and the number of replacements."""
    text, encoding = decode(data)
    if not old:
        raise Mistake("old_string is empty. Give the text to replace, or use write_file.")
    if old == new:
        raise Mistake("old_string and new_string are the same, so nothing changed.")
    plain, old = text.replace("\r\n", "\n"), old.replace("\r\n", "\n")
    if not (count := plain.count(old)):
        raise Mistake(f"old_string is not in the file.{_closest_line(text, old)}")
    if count > 1 and not everywhere:
        raise Mistake(f"old_string occurs {count} times. Include more of its lines, or set replace_all.")
    if len(text) + count * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise Mistake("The file would become too large.")
    edited = text.replace(old, new) if plain == text else "".join(_spliced(text, plain.split(old), old, new))
    return _encode(edited, encoding_after(text, edited, encoding)), count


def _spliced(text: str, around: list[str], old: str, new: str) -> Iterator[str]:
    """`new` between the parts that were `around` each `old`. A line that stays keeps its own end, LF or CRLF."""
    ends = (found[0] for found in re.finditer(r"\r?\n", text))
    usual = "\r\n" if _mostly_crlf(text) else "\n"
    *new_lines, rest = new.replace("\r\n", "\n").split("\n")
    for number, part in enumerate(around):
        if number:
            kept: dict[str, deque[str]] = defaultdict(deque)
            for line in old.split("\n")[:-1]:
                kept[line].append(next(ends))
            yield from (line + (kept[line].popleft() if kept[line] else usual) for line in new_lines)
            yield rest
        yield re.sub("\n", lambda _: next(ends), part)


def syntax_warning(path: str, before: bytes, after: bytes) -> str:
    """Says so if an edit broke Python that compiled. A file for another version of Python never did."""
    if not path.endswith((".py", ".pyi")) or not (problem := _syntax_error(after)) or _syntax_error(before):
        return ""
    return f"\nWarning: the file now has a syntax error: {problem}"


def _syntax_error(source: bytes) -> str | None:
    if len(source) > _MAX_COMPILED_BYTES:
        return None
    # catch_warnings is not safe in threads; this filter fits nothing but the call below.
    warnings.filterwarnings("ignore", module="<edited>")
    try:
        compile(source, "<edited>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    except (ValueError, RecursionError, MemoryError):
        return "Python cannot parse it"
    return None


def _encode(text: str, encoding: str) -> bytes:
    try:
        data = text.encode(encoding)
    except UnicodeEncodeError as error:
        raise Mistake(f"The file is {encoding}, which has no {text[error.start]!a}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise Mistake("The file would become too large.")
    return data


def _mostly_crlf(text: str) -> bool:
    return text.count("\r\n") * 2 > text.count("\n")


def _with_crlf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


def _closest_line(text: str, old: str) -> str:
    if re.match(r" *\d+\t", old):
        return " Leave out the line numbers."
    lines = split_lines(text)[:_MAX_HINT_LINES]
    stripped = [line.strip()[:160] for line in lines]
    wanted, known = [line.strip()[:160] for line in old.split("\n") if line.strip()], set(stripped)
    if not wanted:
        return ""
    missing = next((line for line in wanted if line not in known), wanted[0])
    if close := difflib.get_close_matches(missing, known, n=1):
        index = stripped.index(close[0])
        return f" Copy it exactly. The closest is line {index + 1}:\n{lines[index][:200]}"
    return " Read the file, and copy the text exactly."
