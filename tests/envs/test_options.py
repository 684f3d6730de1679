from pathlib import Path

import pytest

from treegym.envs.options import resolve_options
from treegym.errors import UserError
from treegym_sdk.manifest import Manifest, Option


def read(default, given):
    return resolve_options(Manifest(1, "e", "e:E", options={"x": Option(default)}), {"x": given})["x"]


@pytest.mark.parametrize(
    ("default", "given", "expected"),
    [
        (False, " Yes", True),
        (True, "off", False),
        (1, "1_000", 1000),
        (0.5, 2, 2.0),
        (0.5, "1e-3", 0.001),
        ("", " 7", " 7"),
        ("", Path("a"), "a"),
        ([1], "2, 3", [2, 3]),
        ([0.5], "[1]", [1.0]),
        ({}, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_an_option_takes_its_defaults_type(default, given, expected):
    assert repr(read(default, given)) == repr(expected)


@pytest.mark.parametrize(
    ("default", "given"),
    [
        (False, 1),
        (False, "maybe"),
        (1, True),
        (1, 2.5),
        (1, "2.5"),
        (0.5, True),
        (0.5, "nan"),
        ("", 7),
        ({}, "[]"),
    ],
)
def test_a_value_of_another_type_is_refused(default, given):
    with pytest.raises(UserError, match="The option x of e takes"):
        read(default, given)
