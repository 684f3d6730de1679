import json
import random
import statistics

import pytest
from pytest import approx

from tests.support import cli
from tests.support.profiles import made_up, profile_of
from treegym import UserError
from treegym.profiling.comparison import compare_profiles


def test_before_and_after_then_the_paired_difference(tmp_path):
    profile_of([[0.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.0, 0.5], [None, None]], a := tmp_path / "a")
    profile_of([[1.0, 1.0], [1.0, 1.0], [1.0, 1.0], [0.0, 0.0], [1.0, 1.0]], b := tmp_path / "b")
    result = json.loads(cli.treegym("compare", a, b, "--json", "--top", 2).stdout)
    assert (result["tasks"], result["better"], result["worse"]) == (4, 2, 1)
    assert (result["difference"], result["success_difference"]) == approx((1.25 / 4, 1.5 / 4))
    assert [(row["task_id"], row["difference"]) for row in result["changed_most"]] == [("0", 1), ("1", 0.5)]

    shown = " ".join(cli.treegym("compare", a, b).stdout.split())
    assert "Success rate 37.5% 75.0% +37.5 points" in shown and "Mean reward 0.438 0.750 +0.312" in shown
    assert "may be chance" in shown and "scored only in B" in shown


def test_pairing_finds_a_gain_that_the_spread_between_tasks_hides(tmp_path):
    rng = random.Random(0)
    levels, gains = [rng.random() * 0.9 for _ in range(40)], [rng.gauss(0.03, 0.02) for _ in range(40)]
    before = profile_of([[level] for level in levels], tmp_path / "a")
    after = profile_of([[level + gain] for level, gain in zip(levels, gains, strict=True)], tmp_path / "b")
    assert after["interval"][0] < before["interval"][1]
    mean, half = statistics.fmean(gains), 2.0227 * statistics.stdev(gains) / 40**0.5
    low, high = compare_profiles(tmp_path / "a", tmp_path / "b")["interval"]
    assert 0 < low < mean < high and 2 * half <= high - low <= 1.4 * 2 * half


def test_profiles_with_no_task_in_common_are_refused(tmp_path):
    profile_of([[1.0]], tmp_path / "a")
    profile_of([[made_up("other", 0, 1.0)]], tmp_path / "b")
    with pytest.raises(UserError, match="no scored task in common"):
        compare_profiles(tmp_path / "a", tmp_path / "b")
    with pytest.raises(UserError, match=r"has no profile\.json"):
        compare_profiles(tmp_path, tmp_path / "b")
