"""Run a model inside LangChain's deepagents, on a sandboxed copy of a repository, and print its patch.

Serve the model first with any OpenAI-compatible server that returns tool calls (docs/solve.md), then:

    python examples/deep_agent.py REPO "issue text" http://127.0.0.1:8000/v1 MODEL
"""

import os
import sys

from deepagents import create_deep_agent
from langchain_openai import ChatOpenAI

from deepagents_rl.agent.solving import repository_task
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.integrations.deepagents import sandbox_backend
from deepagents_rl.sandbox import Sandbox


def main(repo: str, issue: str, base_url: str, model_name: str) -> None:
    model = ChatOpenAI(model=model_name, base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
    with Sandbox(SandboxConfig()).workspace(repository_task(repo, issue)) as workspace:
        agent = create_deep_agent(model, backend=sandbox_backend(workspace))
        agent.invoke({"messages": [{"role": "user", "content": issue}]}, {"recursion_limit": 100})
        sys.stdout.buffer.write(workspace.diff().encode(errors="surrogateescape"))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
