"""The places where tests run: the sandbox and Docker."""
