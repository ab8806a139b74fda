"""Small encodings."""


def from_binary(digits):
    """The number that a string of 0s and 1s stands for."""
    return int(digits, 2)


def rotate(char, shift):
    """A letter moved along the alphabet in its own case. Others stay."""
    if char.islower():
        base = ord("a")
    elif char.isupper():
        base = ord("A")
    else:
        return char
    return chr(base + (ord(char) - base + shift) % 26)


def run_lengths(text):
    """Each run of one character, as [character, length]."""
    runs = []
    for char in text:
        if runs and runs[-1][0] == char:
            runs[-1][1] += 1
        else:
            runs.append([char, 1])
    return runs
