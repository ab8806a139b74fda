"""The made-up bugs of the worked examples. Every token of them is paid for in every episode."""

from deepagents_rl.records import Message, ToolCall

PATH, FUNCTION = "app/rent.py", "yearly"
SOURCE = f"def {FUNCTION}(rent):\n    return rent * 10"
BUG, FIX = "rent * 10", "rent * 12"

ISSUE = f"`{FUNCTION}` in {PATH} returns 10 for 1, not 12."

# For the environments that show the file in the prompt.
AREA_PATH, AREA_ISSUE = "shapes.py", "area(2, 3) returns 5, not 6."
AREA_SOURCE = "def area(width, height):\n    return width + height"
AREA_FIXED = AREA_SOURCE.replace("+", "*")


def exchange(name: str, result: str, **arguments: str) -> tuple[Message, Message]:
    call = ToolCall(name=name, arguments=arguments)
    return Message(role="assistant", content="", calls=(call,)), Message(role="tool", content=result)


_NUMBERED = "\n".join(f"{number}\t{line}" for number, line in enumerate(SOURCE.split("\n"), 1))
READING = exchange("read_file", _NUMBERED, file_path=PATH)
