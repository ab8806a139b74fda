"""The seven tools as the model is told of them. Every word is paid for in every prompt.

Names and arguments are those of LangChain's `deepagents`.
"""

from typing import Any

READ_LINES = 100
"""Lines in a read that gives no limit."""
_TYPES = {str: "string", int: "integer", bool: "boolean"}


def _schema(name: str, description: str, required: tuple[str, ...], **defaults: object) -> dict[str, Any]:
    properties: dict[str, Any] = {argument: {"type": "string"} for argument in required}
    properties |= {argument: {"type": _TYPES[type(value)], "default": value} for argument, value in defaults.items()}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOL_SCHEMAS = {
    schema["function"]["name"]: schema
    for schema in (
        _schema("ls", "List a folder.", (), path="/"),
        _schema("glob", "Find files by name, such as *.py.", ("pattern",), path="/"),
        _schema("grep", "Find literal text in files.", ("pattern",), path="/"),
        _schema("read_file", "Read a file's lines.", ("file_path",), offset=0, limit=READ_LINES),
        _schema("write_file", "Write a whole file.", ("file_path", "content")),
        _schema(
            "edit_file", "Replace exact text in a file.", ("file_path", "old_string", "new_string"), replace_all=False
        ),
        _schema("execute", "Run a shell command in the repository.", ("command",)),
    )
}
TOOL_NAMES = tuple(TOOL_SCHEMAS)
READ_ONLY_TOOLS = ("ls", "glob", "grep", "read_file")
