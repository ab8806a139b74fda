"""Reading small pieces of a config language."""


def setting(line):
    """The name and value of `name=value`. The value may hold `=`."""
    name, value = line.split("=", 1)
    return name, value


def literal(text):
    """A boolean, a whole number, or else the text itself."""
    if text in ("true", "false"):
        return text == "true"
    if text.isdigit():
        return int(text)
    return text


def balanced(text):
    """Whether every bracket is opened and then closed."""
    depth = 0
    for char in text:
        if char == "(":
            depth += 1
        elif char == ")":
            depth -= 1
        if depth < 0:
            return False
    return depth == 0
