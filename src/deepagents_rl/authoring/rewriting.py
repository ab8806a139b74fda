"""Having an OpenAI-compatible model turn a failing test into a bug report. It never sees the bug or the fix."""

import re
from dataclasses import dataclass, field

import requests
from requests.adapters import HTTPAdapter, Retry

from deepagents_rl.errors import DarlError
from deepagents_rl.tasks.fields import without_password

_INSTRUCTIONS = (
    "You write bug reports for a Python project. The user gives you a failing test and its error. Write the short "
    "report that a user of the project would file: what they did, with a small example, what they expected, and what "
    "happened. Do not mention the test, and do not guess at the cause or the fix. Answer with the report alone."
)
_MAX_TOKENS = 2000
_TIMEOUT_S = (15, 600)


@dataclass(frozen=True)
class Rewriter:
    base_url: str
    model: str
    api_key: str | None = field(default=None, repr=False)

    def rewrite(self, symptom: str, seed: int) -> str:
        """The report, or nothing if the model was cut off."""
        url = f"{self.base_url.strip().rstrip('/')}/chat/completions"
        request = {
            "model": self.model,
            "messages": [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": symptom}],
            "max_tokens": _MAX_TOKENS,
            "seed": seed,
        }
        retry = Retry(4, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None)
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            with requests.Session() as session:
                for scheme in ("http://", "https://"):
                    session.mount(scheme, HTTPAdapter(max_retries=retry))
                reply = session.post(url, json=request, headers=headers, timeout=_TIMEOUT_S)
            if not reply.ok:
                raise ValueError(f"HTTP {reply.status_code}: {reply.text[:300]}")
            choice = reply.json()["choices"][0]
            text = "" if choice.get("finish_reason") == "length" else choice["message"]["content"] or ""
            return re.split("</think>", text)[-1].strip()
        except (requests.RequestException, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DarlError(
                without_password(
                    f"{url} did not rewrite a statement ({error}). Check --base-url, --model and OPENAI_API_KEY, "
                    "then run the command again: the bugs found so far are kept."
                )
            ) from error
