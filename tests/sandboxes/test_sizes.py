import pytest
from hypothesis import given
from hypothesis import strategies as st

from treegym_sandboxes.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "count"),
    [("512MB", 512 << 20), ("4GB", 4 << 30), (" 1.5 GiB ", 3 << 29), ("64k", 65536), ("10", 10), (7, 7)],
)
def test_usual_spellings(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize(
    "text", ["", "lots", "-1GB", "0", "0.1B", "1e3", "1XB", "1iB", "٣MB", "9" * 5000, 0, -1, True, 1.5, None]
)
def test_what_is_not_a_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="like 512MB"):
        parse_size(text)


@given(st.integers(1, 1 << 20), st.integers(0, 4))
def test_formatting_then_parsing_changes_nothing(number, power):
    count = number * 1024**power
    assert parse_size(format_size(count)) == count


@given(st.text() | st.text("0123456789. kKMGTiB-", max_size=8))
def test_any_text_is_a_positive_size_or_a_value_error(text):
    try:
        assert parse_size(text) > 0
    except ValueError as error:
        assert "is not a size" in str(error)
