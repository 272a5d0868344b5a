import pytest
from robust_det.core.messages import counted
from robust_det.data.text import read_text

TEXTS = ["names: [café]", "ñandú\nÄpfel\n", "0 0.5 0.5 0.1 0.1\r\n", '{"name": "O’Neil – 5 €"}', "x" * 300_000 + "é b"]  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", [b"", b"\x1a"], ids=["plain", "dos"])
def test_text_reads_as_it_was_written(tmp_path, encoding, end):
    for text in TEXTS:
        (tmp_path / "a").write_bytes(text.encode(encoding) + end)
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "行人\n汽车\ncar"),
        ("cp1252", "Fußgänger\nAuto\nvélo"),
        ("shift_jis", "歩行者\n自動車"),
    ],
)
def test_a_systems_own_encoding_is_read(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text


def test_bytes_that_are_no_text_are_refused(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(256)))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_text(tmp_path / "a")


def test_one_thing_is_singular():
    assert counted(1, "boxes taken from their polygon") == "1 box taken from its polygon"
    assert counted(1, "label files without images") == "1 label file without images"
    assert counted(2, "images") == "2 images"
