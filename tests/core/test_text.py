import codecs

import pytest

from rl.core.errors import UserError
from rl.core.text import printable, read_text

WESTERN = 'name = "Zoë\u2019s café \u2013 ¿cuánto? 5 €, 3 m², ação, Größe"\nlr = 1e-5\n'


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "a.toml").write_bytes(WESTERN.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "a.toml") == WESTERN


def test_a_guessed_encoding_is_announced(tmp_path, caplog):
    (tmp_path / "a.toml").write_bytes(WESTERN.encode("cp1252"))
    read_text(tmp_path / "a.toml")
    assert "Windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир", "cp1251"),
        ("北京大学", "gbk"),
        ("こんにちは", "cp932"),
        ("안녕하세요", "cp949"),
        ("Wałęsa", "cp1250"),
        ("café", "mac_roman"),
        ("café", "cp850"),
    ],
)
def test_other_code_pages_are_refused_rather_than_misread(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(f"prompt\n{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"a\.csv, line 2: .*UTF-8"):
        read_text(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é\n".encode() + "é\n".encode("cp1252"), "line 2: .* mixes encodings"),
        (codecs.BOM_UTF8 + b"a\nb\xff", "line 2: the file begins as UTF-8"),
        ("a\nb\nc".encode("utf-16")[:-1], "line 3: the file begins as UTF-16"),
        (b"PK\x03\x04...", "spreadsheet"),
    ],
)
def test_damaged_text_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "a.csv")


def test_terminal_controls_are_spelled_out():
    assert printable("a\x1b[2J\r\n\té") == "a\\x1b[2J\\r\n\té"
