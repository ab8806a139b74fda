"""Making text fit to leave the machine."""

from collections.abc import Mapping
from typing import Any

from deepagents_rl.secrets import Secrets


def scrub(value: Any, secrets: Secrets, max_chars: int = 20_000) -> Any:
    """JSON-like data with each string redacted, valid as UTF-8, and cut in the middle to about `max_chars`."""
    if isinstance(value, Mapping):
        return {scrub(key, secrets): scrub(item, secrets, max_chars) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item, secrets, max_chars) for item in value]
    if not isinstance(value, str):
        return value
    text = secrets.redact(value).encode(errors="replace").decode()  # first, or a cut could leave half a secret
    if len(text) <= max_chars:
        return text
    half = max_chars // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
