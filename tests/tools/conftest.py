from tests.sandbox.conftest import confined, sandbox, sandbox_of, task, tier  # noqa: F401
