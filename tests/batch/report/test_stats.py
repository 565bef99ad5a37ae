import random
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.batch.report.stats import Score, paired_change, paired_test, pass_at, pass_rate

scores = st.lists(
    st.integers(1, 9).flatmap(lambda n: st.builds(Score, st.integers(0, n), st.just(n), st.just(0))), min_size=1
)


@pytest.mark.parametrize(
    ("passed", "tasks", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611), (1, 29, 0.0061, 0.1718)]
)
def test_without_repeats_the_interval_is_wilsons(passed, tasks, low, high):
    rate = pass_rate([Score(n < passed, 1) for n in range(tasks)])
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=1e-4)


def test_repeats_that_agree_do_not_narrow_the_interval():
    once = pass_rate([Score(1, 1), Score(0, 1)] * 5)
    assert pass_rate([Score(50, 50), Score(0, 50)] * 5) == once
    assert pass_rate([Score(25, 50)] * 10).low > once.low


def test_a_task_with_more_repeats_weighs_no_more():
    assert pass_rate([Score(9, 9), Score(0, 1)]).value == 0.5


@pytest.mark.parametrize("tasks", [5, 30])
@pytest.mark.parametrize("shape", [(0.2, 0.2), (1, 1), (20, 20), (0.9, 0.1), (9, 1)])
def test_the_interval_covers_the_true_rate(tasks, shape):
    rng, covered = random.Random(1), 0
    for _ in range(500):
        chances = [rng.betavariate(*shape) for _ in range(tasks)]
        rate = pass_rate([Score(sum(rng.random() < chance for _ in range(5)), 5) for chance in chances])
        covered += rate.low <= shape[0] / sum(shape) <= rate.high
    assert covered / 500 > 0.93


@given(scores)
def test_bounds(scores):
    rate = pass_rate(scores)
    assert 0 <= rate.low <= rate.value <= rate.high <= 1
    assert rate.low < rate.high
    assert pass_at(1, scores) == pytest.approx(rate.value)


def test_pass_at_k_leaves_out_tasks_with_fewer_tries():
    assert pass_at(2, [Score(1, 4), Score(0, 2), Score(1, 1)]) == 0.25
    assert pass_at(5, [Score(1, 4)]) is None


@given(st.lists(st.floats(-1, 1), min_size=1))
def test_a_change_mirrors_when_the_runs_swap(changes):
    forward, back = paired_change(changes), paired_change([-change for change in changes])
    assert (forward.low, forward.value) == pytest.approx((-back.high, -back.value))
    assert forward.low < forward.high


@pytest.mark.parametrize(("gains", "losses", "chance"), [(0, 0, 1), (5, 0, 1 / 16), (1, 9, 22 / 1024), (5000, 5000, 1)])
def test_without_repeats_the_paired_test_is_the_sign_test(gains, losses, chance):
    won, lost = Score(1, 1), Score(0, 1)
    pairs = [(lost, won)] * gains + [(won, lost)] * losses + [(won, won), (lost, lost)]
    assert paired_test(pairs) == pytest.approx(((gains - losses) / 2, chance))


@pytest.mark.parametrize("seed", range(10))
def test_the_paired_test_counts_every_way_to_deal_a_tasks_results_to_the_runs(seed):
    rng = random.Random(seed)
    tasks = [[[rng.random() < 0.6 for _ in range(rng.randint(1, 3))] for _ in "ab"] for _ in range(3)]
    totals = list(map(sum, product(*(map(sum, combinations(a + b, len(b))) for a, b in tasks))))
    seen = sum(sum(b) for _, b in tasks)
    tail = min(sum(total <= seen for total in totals), sum(total >= seen for total in totals)) / len(totals)
    found = paired_test([Score(sum(side), len(side)) for side in task] for task in tasks)
    assert found == pytest.approx((seen - sum(totals) / len(totals), min(1, 2 * tail)))


def test_the_normal_curve_takes_over_without_a_jump():
    def chance(ties):
        up, down = (Score(0, 1), Score(1, 1)), (Score(1, 1), Score(0, 1))
        return paired_test([up, down] * ties + [down] * 40)[1]

    assert chance(180) < chance(181) == pytest.approx(chance(180), rel=0.02)


def share_of_drops(tasks, repeats, shape, factor, trials):
    """How often a run is called worse whose chance on each task is `factor` times that of the run before it."""
    rng, called = random.Random(1), 0

    def score(chance, n):
        return Score(sum(rng.random() < chance for _ in range(n)), n)

    for _ in range(trials):
        chances = [rng.betavariate(*shape) for _ in range(tasks)]
        excess, p = paired_test((score(c, repeats[0]), score(c * factor, repeats[1])) for c in chances)
        called += excess < 0 and p < 0.05
    return called / trials


@pytest.mark.parametrize(("tasks", "repeats"), [(10, (1, 1)), (80, (1, 1)), (10, (5, 5)), (20, (5, 1))])
@pytest.mark.parametrize("shape", [(0.3, 0.3), (9, 9)])
def test_equal_runs_seldom_raise_an_alarm(tasks, repeats, shape):
    assert share_of_drops(tasks, repeats, shape, 1, 400) <= 0.025


def test_a_real_drop_is_found():
    assert share_of_drops(30, (5, 5), (0.3, 0.3), 0.6, 100) > 0.9
