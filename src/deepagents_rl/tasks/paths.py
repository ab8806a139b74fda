"""What a path in a repository tells about its file."""

import re

TEST_FOLDERS = frozenset({"test", "tests", "testing", "unit_tests", "unittests", "__tests__"})
_TEST_FILE = re.compile(r"test_.*\.py|unittest_.*\.py|.*_tests?\.py|tests\.py|conftest\.py", re.DOTALL)
_CODE = re.compile(r"\.(?:py[ix]?|[ch](?:pp)?|cc|cs|go|java|kt|rs|[jt]sx?|php|rb|swift)\Z")


def is_code(path: str) -> bool:
    return _CODE.search(path) is not None


def is_test_path(path: str) -> bool:
    """Whether a repository path looks like a test, or lies in a folder of tests."""
    return is_test_file(path) or not TEST_FOLDERS.isdisjoint(path.split("/")[:-1])


def is_test_file(path: str) -> bool:
    """Whether the file's own name marks it as test code."""
    return bool(_TEST_FILE.fullmatch(path.rpartition("/")[2]))
