from pathlib import Path

import pytest

from isn_controller.errors import InputError
from isn_controller.textfile import check_writable, read_text
from isn_tools.tables import column_name, find_table, read_lines

PATH = Path("t.csv")


def rows(text):
    def is_header(cells):
        return {"a", "b_port"} <= set(map(column_name, cells))

    return list(find_table(PATH, read_lines(PATH, text), is_header).rows())


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("title", ["b_port", "B Port", "bPort", '"B-PORT" '])
def test_rows_come_with_their_lines(separator, title):
    header = f"A,{title}"
    lines = ["sep=,", '"Cables, Monday', "", header, "1, 2", ",", "# x", header, '"3\n4"', "5,6,"]
    found = rows("\r\n".join(lines).replace(",", separator))
    assert found == [(5, ["1", "2"]), (9, ["3\n4", ""]), (11, ["5", "6"])]


def test_a_title_may_be_wrapped():
    assert rows('a,"b\nport"\n1,2\n') == [(3, ["1", "2"])]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1,2,3", "3 cells under 2 columns"),
        ('1,"2\n3,4', "quote that is not closed"),
        ('1,"2\n3,"4"', "quote that is not closed"),
    ],
)
def test_a_broken_row_is_named(body, message):
    with pytest.raises(InputError, match=f"t.csv:2: .*{message}"):
        rows(f"a,b port\n{body}\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_gives_the_encoding(tmp_path, encoding):
    path = tmp_path / "t.csv"
    path.write_bytes("\ufeffé,b\n".encode(encoding))
    assert read_text(path) == "é,b\n"


def test_an_input_is_not_written_over_by_any_name(tmp_path):
    source = tmp_path / "in.csv"
    source.touch()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for name in ("in.csv", "soft", "hard", f"../{tmp_path.name}/in.csv"):
        with pytest.raises(InputError, match="it is the input"):
            check_writable(tmp_path / name, ["leaf-spine-8", source])
    (tmp_path / "old.html").touch()
    check_writable(tmp_path / "old.html", [source])
