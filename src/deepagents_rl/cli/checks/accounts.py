"""Checks of the secrets, and of the services that they open."""

from typing import Any

import requests

from deepagents_rl.cli.checks.result import Result
from deepagents_rl.config import Config
from deepagents_rl.errors import DarlError
from deepagents_rl.hub.repo import HubRepo
from deepagents_rl.secrets import SECRET_NAMES, Secrets, needed_secrets

_PATIENCE_S = 15


def secrets_present(config: Config, secrets: Secrets) -> Result:
    secrets.require(needed_secrets(config, secrets))
    found = [name for name in SECRET_NAMES if secrets.get(name)]
    files = "".join(f" Read {path}." for path in secrets.files)
    return Result("ok", (f"Found {', '.join(found)}." if found else "This config needs none.") + files)


def hub(config: Config, secrets: Secrets) -> Result:
    if not (config.hub.repo_id and (token := secrets.get("HF_TOKEN"))):
        return Result("skip", "Without HF_REPO_ID and HF_TOKEN, checkpoints stay on this machine.")
    HubRepo(config.hub.repo_id, token, _PATIENCE_S).open_for_writing()
    return Result("ok", f"HF_TOKEN may write to {config.hub.repo_id}.")


def wandb(config: Config, secrets: Secrets) -> Result:
    if "WANDB_API_KEY" not in needed_secrets(config, secrets) or not (key := secrets.get("WANDB_API_KEY")):
        return Result("skip", "W&B is off or offline, or has no WANDB_API_KEY.")
    url = (secrets.get("WANDB_BASE_URL") or "https://api.wandb.ai").rstrip("/")
    fix = "Copy WANDB_API_KEY again from https://wandb.ai/authorize, or set DARL_WANDB=0."
    reply = _ask("POST", f"{url}/graphql", ("api", key), fix, {"query": "query Viewer { viewer { entity } }"})
    if not (viewer := (reply.get("data") or {}).get("viewer")):  # an unknown key is taken as no key
        raise DarlError(f"{url} does not know this key. {fix}")
    return Result("ok", f"Signed in as {viewer.get('entity')}; the project is {config.wandb.project}.")


def langfuse(config: Config, secrets: Secrets) -> Result:
    public, secret = secrets.get("LANGFUSE_PUBLIC_KEY"), secrets.get("LANGFUSE_SECRET_KEY")
    if config.langfuse.enabled is False or not (public and secret):
        return Result("skip", "Langfuse is off, or lacks a key.")
    host = config.langfuse.host.rstrip("/")
    fix = "Check both keys, and that LANGFUSE_HOST is your project's region; or set DARL_LANGFUSE=0."
    _ask("GET", f"{host}/api/public/projects", (public, secret), fix)
    return Result("ok", f"{host} takes the keys.")


def _ask(method: str, url: str, auth: tuple[str, str], fix: str, body: dict[str, str] | None = None) -> dict[str, Any]:
    try:
        reply = requests.request(method, url, auth=auth, json=body, timeout=_PATIENCE_S)
        if reply.status_code in (401, 403):
            raise DarlError(f"{url} refused the credentials. {fix}")
        reply.raise_for_status()
        content = reply.json()
    except requests.RequestException as error:
        raise DarlError(f"{url} gave no usable answer ({error}). Check the address and the connection.") from error
    return content if isinstance(content, dict) else {}
