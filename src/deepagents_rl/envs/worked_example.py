"""The made-up bug of the worked examples. Every token of it is paid for in every episode."""

from deepagents_rl.records import Message, ToolCall

PATH = "shop/cart.py"
SOURCE = "def total(price, count):\n    return price + count"
BUG, FIX = "price + count", "price * count"

REQUEST = Message(
    role="user", content=f"Files: README.md shop/\nIssue: `total` in `{PATH}` gives 5 for 2 and 3, not 6."
)


def exchange(name: str, result: str, **arguments: str) -> tuple[Message, Message]:
    call = ToolCall(name=name, arguments=arguments)
    return Message(role="assistant", content="", calls=(call,)), Message(role="tool", content=result)


READING = exchange("read_file", SOURCE, file_path=PATH)
