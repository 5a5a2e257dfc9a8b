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


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        (WESTERN, "cp1252", "cp1252"),
        ("déjà vu", "cp1252", "cp1252"),
        ("mañana", "cp1252", "cp1252"),
        ("Quanto è 2 più tre? Perché è così?", "cp1252", "cp1252"),
        ("£5", "cp1252", "cp1252"),
        ("Привет, мир", "cp1251", "cp1251"),
        ("北京大学", "gbk", "gb18030"),
        ("こんにちは", "cp932", "cp932"),
        ("안녕하세요", "cp949", "cp949"),
        ("Ile jabłek ma Łukasz, jeśli kupił pięć więcej?", "cp1250", "cp1250"),
    ],
)
def test_a_code_page_is_read_and_named(tmp_path, caplog, text, encoding, name):
    (tmp_path / "a.csv").write_bytes(f"prompt\n{text}\n".encode(encoding))
    assert read_text(tmp_path / "a.csv") == f"prompt\n{text}\n"
    assert f"a.csv is not UTF-8, and is read as {name}: " in caplog.text
    assert next(letter for letter in text if not letter.isascii()) in caplog.text


def test_the_notice_shows_what_mixed_encodings_turn_into(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes("prompt\ncafé\n".encode() + "thé\n".encode("cp1252"))
    read_text(tmp_path / "a.csv")
    assert "cafÃ©" in caplog.text


@pytest.mark.parametrize("text", ["", "plain", "a line\n" * 50_000 + "é"], ids=["empty", "ascii", "late"])
def test_utf8_is_read_without_a_notice_wherever_its_first_accent_is(tmp_path, caplog, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert (read_text(tmp_path / "a.csv"), caplog.text) == (text, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café\nthé".encode()[:-1], "line 2: this is not utf-8. The file is cut short"),
        ("a\nb\nc".encode("utf-16")[:-1], "line 3: this is not utf-16"),
        (b"PK\x03\x04...", "is not text, but application/zip"),
    ],
)
def test_damaged_text_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "a.csv")


def test_terminal_controls_are_spelled_out():
    assert printable("a\x1b[2J\r\n\té") == "a\\x1b[2J\\r\n\té"
