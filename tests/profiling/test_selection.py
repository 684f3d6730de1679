import pytest

from tests.support.profiles import profile_of
from treegym import UserError
from treegym.config.schema import ModelSettings
from treegym.profiling.selection import check_profile, select_tasks
from treegym.tasks.splits import Task

GROUPS = [[0.0, 0.0], [0.0, 1.0], [1.0, 1.0], [1.0, 0.0], [-0.1, 0.0], [None, None]]
MODEL = ModelSettings(name="some-model")


def tasks(questions):
    return [Task(str(place), {"id": place, "question": question}) for place, question in enumerate(questions)]


def questions(chosen):
    return [task.data["question"] for task in chosen]


def test_tasks_are_matched_by_content(tmp_path):
    profile_of(GROUPS, tmp_path)
    selection = select_tasks(tmp_path, "made-up", tasks([5, 4, 3, 2, 1, 0]), MODEL, {})
    assert (questions(selection.mixed), questions(selection.others)) == ([4, 3, 1], [5, 2, 0])
    assert selection.warnings == []


def test_a_profile_of_some_tasks_or_of_more_is_fine(tmp_path):
    profile_of(GROUPS, tmp_path)
    selection = select_tasks(tmp_path, "made-up", tasks(range(100)), MODEL)
    assert (questions(selection.mixed), len(selection.others)) == ([1, 3, 4], 97)
    assert "covers 6 of" in selection.warnings[0]
    assert questions(select_tasks(tmp_path, "made-up", tasks([2, 3]), MODEL).mixed) == [3]


def test_other_tasks_are_refused(tmp_path):
    profile_of(GROUPS, tmp_path)
    with pytest.raises(UserError, match="other tasks: 2 of its 6"):
        select_tasks(tmp_path, "made-up", tasks([0, 1, 12, 13, 14, 15]), MODEL)
    with pytest.raises(UserError, match="not of frozenlake"):
        check_profile(tmp_path, ["frozenlake"])
    with pytest.raises(UserError, match="not a folder"):
        check_profile(tmp_path / "nowhere")


@pytest.mark.parametrize(
    "groups", [[[0.3, 0.1 + 0.2], [1.0, 1.0]], [[0.0], [1.0]], [[0.0, 0.0]] * 2 + [[0.0, 1.0]]]
)
def test_no_signal_is_refused(tmp_path, groups):
    profile_of(groups, tmp_path)
    with pytest.raises(UserError, match="no signal"):
        select_tasks(tmp_path, "made-up", tasks([0, 1]), MODEL)


def test_another_model_sampling_or_option_gives_a_warning(tmp_path):
    profile_of(GROUPS, tmp_path)
    other = ModelSettings(name="other", temperature=0.5)
    model, sampling, options = select_tasks(tmp_path, "made-up", tasks(range(6)), other, {"size": 3}).warnings
    assert "'some-model', not 'other'" in model and "size" in options
    assert "temperature was 1.0 and is 0.5" in sampling
