import pytest

from orchestrator.batch.tasks import Task, select
from orchestrator.errors import InputError

TASKS = [Task("a", "d", tags=("easy",)), Task("b", "d", tags=("hard",)), Task("c", "d", tags=("easy", "slow"))]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "abc"),
        ({"ids": ["c", "a"]}, "ac"),
        ({"tags": ["hard", "slow"]}, "bc"),
        ({"ids": ["a", "b"], "tags": ["easy"]}, "a"),
        ({"tags": ["hard", "slow"], "limit": 1}, "b"),
        ({"exclude": ["[ab]"], "limit": 1}, "c"),
    ],
)
def test_filters(filters, expected):
    assert "".join(task.id for task in select(TASKS, **filters)) == expected


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"ids": ["a", "z"]}, "no task has the id 'z'"),
        ({"tags": ["esy"]}, "try: 'easy'"),
        ({"ids": ["a"], "tags": ["hard"]}, "none of the tasks"),
        ({"limit": 0}, "at least 1"),
        ({"exclude": ["a", "z*"]}, "no task has the id .z"),
        ({"exclude": ["*"]}, "every task is excluded"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused(filters, expected):
    with pytest.raises(InputError, match=expected):
        select(TASKS, **filters)
