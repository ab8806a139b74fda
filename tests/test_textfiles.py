import pytest

from deepagents_rl.errors import InputError
from deepagents_rl.textfiles import read_json_rows

ROWS = [{"a": "é\u2028"}, {"a": 2}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", ['{"a": "é\u2028"}\r\n\r\n {"a": 2}', '[\n{"a": "é\u2028"},\n{"a": 2}\n]\n'])
def test_rows_are_read_however_they_were_saved(tmp_path, text, encoding):
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    assert [row for _, row in read_json_rows(tmp_path / "rows")] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n\n{"a": }\n', "line 3: not valid JSON"),
        (b"{}\n7\n", "line 2: expected a JSON object"),
        (b'{}\n{"a": "\xe9"}\n', "line 2: not UTF-8"),
        (b"[" * 100_000, "line 1: nested too deeply"),
    ],
    ids=["syntax", "scalar", "latin-1", "deep"],
)
def test_a_bad_row_is_located(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_json_rows(tmp_path / "rows"))
