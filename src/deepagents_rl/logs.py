"""The package's log, with secrets taken out."""

import logging

from deepagents_rl.secrets import Secrets


class _Redacting(logging.Formatter):
    def __init__(self, secrets: Secrets, layout: str) -> None:
        super().__init__(layout)
        self.secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        record.severity = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return self.secrets.redact(super().format(record))


def printable(text: str) -> str:
    """One plain line. Text from a task or a model must not move the cursor or forge a line of the log."""
    return "".join(character if character.isprintable() else " " for character in text)


def log_to(handler: logging.Handler, secrets: Secrets, level: str, *, timestamps: bool = False) -> None:
    handler.setFormatter(_Redacting(secrets, "%(asctime)s " * timestamps + "%(severity)s%(message)s"))
    logger = logging.getLogger("deepagents_rl")
    logger.setLevel(level)
    logger.addHandler(handler)
