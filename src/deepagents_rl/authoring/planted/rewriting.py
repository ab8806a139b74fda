"""Having an OpenAI-compatible model turn a failing test into a bug report. It never sees the bug or the fix."""

import threading

from deepagents_rl.api_client import ApiClient
from deepagents_rl.errors import DarlError, Fault

_INSTRUCTIONS = (
    "You write bug reports for a Python project. The user gives you a failing test and its error. Write the short "
    "report that a user of the project would file: what they did, with a small example, what they expected, and what "
    "happened. Do not mention the test, and do not guess at the cause or the fix. Answer with the report alone."
)
_MAX_TOKENS = 2000


class Rewriter:
    """Writes the statements of `darl tasks make --base-url`."""

    def __init__(self, base_url: str, model: str, api_key: str | None = None) -> None:
        self.model, self._client = model, ApiClient(base_url, model, api_key)

    def rewrite(self, symptom: str, seed: int) -> str:
        """The report, or nothing if the model ran out of tokens."""
        request = {
            "messages": [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": symptom}],
            "max_tokens": _MAX_TOKENS,
            "seed": seed,
        }
        try:
            completion = self._client.complete(request, threading.Event())
        except Fault as error:
            raise DarlError(
                f"A statement was not rewritten. {error} Then run the command again: the bugs found so far are kept."
            ) from error
        if completion is None or completion.choices[0].cut_off:
            return ""
        return completion.choices[0].message.text.rpartition("</think>")[2].strip()
