"""A run folder, read once, and the figures that every report shows."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple, TypeVar

from orchestrator.batch import records
from orchestrator.batch.lineages import generation_numbers
from orchestrator.batch.records import Attempt, Key, Manifest, Mode, Outcome
from orchestrator.batch.report.evolution.steps import GenerationStep, read_steps
from orchestrator.batch.report.model_label import get_model_label
from orchestrator.batch.report.revised import RevisedScore, revised_scores
from orchestrator.batch.report.stats import Rate, Score, pass_at, pass_rate
from orchestrator.batch.tasks.definitions import read_definitions
from orchestrator.errors import InputError
from orchestrator.network.calls import ModelUse
from orchestrator.text import one_line, printable
from orchestrator.trajectory.conversation import cut

_K = TypeVar("_K", bound=Hashable)
_LONGEST_CHECK = 2000


class _TaskFacts(NamedTuple):
    """What a run folder says of a task apart from its attempts. With no word of one, it can only lower the rate."""

    checked: bool = True
    tags: tuple[str, ...] = ()
    check: str = ""
    expected: str = ""


class _Entry(NamedTuple):
    """One repeat of a task that has a check. `passed` is None while it has no score."""

    id: str
    passed: bool | None
    tags: tuple[str, ...] = ()
    generation: int | None = None
    lane: int = 0


@dataclass(frozen=True)
class Run:
    """`standing` has the one attempt that speaks for each task and repeat. `results` is that less the held-out.

    `generations` has each lineage and generation that was kept or has met a held-out task, in order.
    """

    folder: Path
    name: str
    manifest: Manifest
    attempts: list[Attempt]
    standing: list[Attempt]
    results: list[Attempt]
    spent_usd: float
    tasks: dict[str, _TaskFacts]
    generations: list[tuple[int, int]]

    @cached_property
    def model(self) -> str:
        """The model that answered the run's tasks."""
        return get_model_label(self.manifest, self.attempts)

    @property
    def turns(self) -> int:
        """How often a generation meets each held-out task."""
        return math.ceil(self.manifest.repeat / max(1, self.manifest.lanes))

    @cached_property
    def last_generations(self) -> dict[int, int]:
        """By lineage, those whose held-out scores are the run's headline."""
        return dict(self.generations or [(0, 0)]) if self.manifest.held_out else {}

    def is_current(self, attempt: Attempt) -> bool:
        """False for a held-out attempt of a generation that has a successor."""
        return not attempt.held_out or self.last_generations.get(attempt.lane) == (attempt.generation or 0)

    @cached_property
    def exams(self) -> list[Attempt]:
        """The held-out attempts of each lineage's last generation."""
        return [attempt for attempt in self.standing if attempt.held_out and self.is_current(attempt)]

    @cached_property
    def has_rewards(self) -> bool:
        """Whether any check gave a number. If none did, the mean reward is the share of passes."""
        return any(attempt.reward is not None for attempt in self.standing)

    @property
    def current(self) -> list[Attempt]:
        return self.exams + self.results

    @cached_property
    def _stands(self) -> set[str]:
        return {attempt.attempt for attempt in self.standing}

    def role(self, attempt: Attempt) -> str:
        """Why a finished attempt does not speak for its task; "" if it does."""
        if attempt.attempt in self._stands:
            return ""
        return "replaced" if attempt.outcome.scored else "retried"

    def criteria(self, attempt: Attempt) -> dict[str, str]:
        """What it was scored by, as inert text. A task may have changed since an attempt that does not stand."""
        if self.role(attempt) or not attempt.outcome.scored or not (task := self.tasks.get(attempt.id)):
            return {}
        named = {"Check": task.check, "Expected answer": task.expected}
        return {title: printable(text) for title, text in named.items() if text}

    def label(self, key: Key) -> str:
        label = f"{key.id} #{key.repeat + 1}" if (self.turns if key.against else self.manifest.repeat) > 1 else key.id
        if not key.against:
            return label
        return f"{label} (held out{f', lineage {key.against[0]}' * (self.manifest.lanes > 1)})"

    def exams_not_run(self, generations: Iterable[tuple[int, int]]) -> list[Key]:
        """The held-out tasks that these generations have yet to meet."""
        begun, turns = {attempt.key for attempt in self.standing}, range(self.turns)
        keys = (Key(id, turn, against) for against in generations for id in self.manifest.held_out for turn in turns)
        return [key for key in keys if key not in begun]

    def not_run(self) -> list[Key]:
        """The tasks and repeats that have had no attempt."""
        begun = {attempt.key for attempt in self.results}
        only_held_out = {attempt.id for attempt in self.standing} - {key.id for key in begun}
        ids = (id for id in self.manifest.tasks if id not in only_held_out)
        return [key for id in ids for repeat in range(self.manifest.repeat) if (key := Key(id, repeat)) not in begun]


@dataclass(frozen=True)
class Generation:
    """The pass rate of one generation, over all lineages and for each lineage."""

    generation: int
    pass_rate: Rate
    by_lineage: dict[int, float]


@dataclass(frozen=True)
class Cost:
    """The spending of a run. `usd` is None if no cost is known, and a lower bound unless `complete` is true."""

    usd: float | None
    complete: bool
    unknown_attempts: int
    prompt_tokens: int | None
    completion_tokens: int | None


@dataclass(frozen=True)
class Time:
    """The durations of a run, in seconds.

    Attributes:
        elapsed: The time during which at least one attempt was running.
        median: The median duration of scored attempts.
        longest: The maximum duration of scored attempts.
    """

    elapsed: float
    median: float | None
    longest: float | None


@dataclass(frozen=True)
class Figures:
    """The score of a set of tasks. `outcomes` counts each repeat of a task once.

    The rates are over the `rated` and the `unscored`: every repeat of every selected task that has a check. `pass_at`
    holds if the unscored fail, and `pass_at_most` if they pass. `reward` is over the `rated` alone, since a reward has
    no bounds; each of the named `rewards` is over the attempts that have it.
    """

    pass_rate: Rate | None
    passed: int
    rated: int
    unscored: int
    reward: float | None
    rewards: dict[str, float]
    pass_at: dict[int, float]
    pass_at_most: dict[int, float]
    by_tag: dict[str, Rate]
    outcomes: dict[Outcome, int]
    not_run: int


@dataclass(frozen=True)
class Gate:
    """The verdict on `min_pass_rate` and `fail_on_regression`. `reasons` explains it, and has no untrusted text."""

    passed: bool
    has_errors: bool
    reasons: list[str]


@dataclass(frozen=True)
class Summary(Figures):
    """The figures of the run's own tasks. `held_out` has those of the held-out tasks on the `last_generations`.

    `errors` and `models` cover all attempts, retried ones too. `rules` counts scores by the rules that gave them.
    """

    name: str
    model: str
    held_out: Figures | None
    last_generations: dict[int, int]
    timed_out: int
    rules: dict[int, int]
    models: dict[str, ModelUse]
    errors: dict[str, int]
    cost: Cost
    time: Time
    generations: list[Generation]
    generations_held_out: bool
    evolution: list[GenerationStep]
    revised: list[RevisedScore]
    gate: Gate | None = None

    @property
    def headline(self) -> Figures:
        """The figures of the held-out tasks if there are any, and otherwise those of the run's own tasks."""
        return self.held_out or self


def read_run(folder: Path) -> Run:
    if not os.path.lexists(folder / records.MANIFEST) and (inside := sorted(folder.glob(f"*/{records.MANIFEST}"))):
        some = ", ".join(one_line(str(each.parent)) for each in inside[:3])
        raise InputError(f"{folder} is not a run folder, but has runs in it", hint=f"one such as {some}")
    manifest = records.read_manifest(folder)
    attempts = list(records.read_attempts(folder))
    order = {id: index for index, id in enumerate([*manifest.tasks, *manifest.held_out])}
    standing = sorted(
        records.standing(attempts, manifest.withdrawn).values(),
        key=lambda a: (a.held_out, order.get(a.id, len(order)), a.key.against or (0, 0), a.repeat),
    )
    results = [attempt for attempt in standing if not attempt.held_out]
    tasks = {row["id"]: _known(row) for row in read_definitions(folder)}
    generations = {against for attempt in standing if (against := attempt.key.against)}
    if manifest.mode is Mode.EVOLVE:
        generations |= {(lane, n) for lane in range(manifest.lanes) for n in generation_numbers(folder, lane)}
    name, spent = folder.resolve().name, records.read_spending(folder)
    return Run(folder, name, manifest, attempts, standing, results, spent, tasks, sorted(generations))


def _known(definition: dict[str, object]) -> _TaskFacts:
    tags = definition.get("tags")
    checked = any(map(definition.get, ("check", "expected", "folder")))
    check, expected = (cut(str(definition.get(name) or ""), _LONGEST_CHECK) for name in ("check", "expected"))
    return _TaskFacts(checked, tuple(map(str, tags)) if isinstance(tags, list) else (), check, expected)


def summarize(run: Run) -> Summary:
    not_run, held_out = run.not_run(), [attempt for attempt in run.standing if attempt.held_out]
    last = run.last_generations
    # A generation is plotted once it has met any held-out task.
    met = dict.fromkeys(against for attempt in held_out if (against := attempt.key.against))
    plotted = _entries(run, held_out, run.exams_not_run(met)) if held_out else _entries(run, run.results, not_run)
    return Summary(
        **vars(_figures(run, run.results, not_run)),
        name=run.name,
        model=run.model,
        held_out=_figures(run, run.exams, run.exams_not_run(last.items())) if last else None,
        last_generations=last,
        timed_out=sum(attempt.timed_out and attempt.outcome.scored for attempt in run.current),
        rules=dict(sorted(Counter(attempt.rules for attempt in run.standing if attempt.outcome.scored).items())),
        models=_models(run.attempts),
        errors=dict(Counter(headline(a) for a in run.attempts if a.outcome is Outcome.ERROR).most_common()),
        cost=_cost(run),
        time=_time(run),
        generations=_generations(plotted),
        generations_held_out=bool(held_out),
        evolution=read_steps(run.folder, run.generations, run.attempts, run.standing),
        revised=revised_scores(run.attempts, run.standing, run.label),
    )


def _figures(run: Run, standing: list[Attempt], not_run: list[Key]) -> Figures:
    entries = _entries(run, standing, not_run)
    by_task = _scores(entries).values()
    most = max((score.worst.rated for score in by_task), default=0)
    ks = [k for k in (1, 2, 3, 5, 10, 20, 50, 100) if k < most] + [most] if most > 1 else []
    outcomes = Counter(attempt.outcome for attempt in standing)
    named: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for attempt in standing:
        for name, value in attempt.rewards.items() if attempt.rated else ():
            named[name].append((attempt.id, value))
    return Figures(
        pass_rate=pass_rate(by_task),
        passed=sum(score.passed for score in by_task),
        rated=sum(score.rated for score in by_task),
        unscored=sum(score.unscored for score in by_task),
        reward=_mean_reward((a.id, reward) for a in standing if (reward := reward_of(a)) is not None),
        rewards={name: found for name, given in named.items() if (found := _mean_reward(given)) is not None},
        pass_at={k: pass_at(k, (score.worst for score in by_task)) or 0.0 for k in ks},
        pass_at_most={k: pass_at(k, (score.best for score in by_task)) or 0.0 for k in ks},
        by_tag=_rates(entries, lambda entry: entry.tags),
        outcomes={outcome: outcomes[outcome] for outcome in Outcome},
        not_run=len(not_run),
    )


def reward_of(attempt: Attempt) -> float | None:
    """None unless it is in the pass rate. A check that gave no number gave 1 for a pass, and else 0."""
    if not attempt.rated:
        return None
    return float(attempt.outcome is Outcome.PASSED) if attempt.reward is None else attempt.reward


def headline(attempt: Attempt) -> str:
    """The first line of the reason."""
    return attempt.reason.strip().partition("\n")[0]


def scores(attempts: Iterable[Attempt]) -> dict[str, Score]:
    """By task id, over the attempts that count."""
    return _scores(_Entry(attempt.id, attempt.outcome is Outcome.PASSED) for attempt in attempts if attempt.rated)


def _entries(run: Run, standing: list[Attempt], not_run: list[Key]) -> list[_Entry]:
    entries = []
    for each in standing:
        # A task with no score may have gained or lost its check since its last attempt.
        if each.checked if each.outcome.scored else run.tasks.get(each.id, each).checked:
            passed = each.outcome is Outcome.PASSED if each.outcome.scored else None
            entries.append(_Entry(each.id, passed, each.tags, each.generation, each.lane))
    known = {each.id: _TaskFacts(each.checked, each.tags) for each in standing} | run.tasks
    for key in not_run:
        if (task := known.get(key.id, _TaskFacts())).checked:
            lane, generation = key.against or (0, None)
            entries.append(_Entry(key.id, None, task.tags, generation, lane))
    return entries


def _mean_reward(given: Iterable[tuple[str, float]]) -> float | None:
    """Of each task's own mean, so that it weighs tasks as the pass rate does."""
    by_task: dict[str, list[float]] = defaultdict(list)
    for id, reward in given:
        if math.isfinite(reward):
            by_task[id].append(reward)
    means = [rewards[0] if len(rewards) == 1 else mean(rewards) for rewards in by_task.values()]
    return mean(means) if means else None


def _scores(entries: Iterable[_Entry]) -> dict[str, Score]:
    counts: dict[str, Counter[bool | None]] = defaultdict(Counter)
    for entry in entries:
        counts[entry.id][entry.passed] += 1
    return {id: Score(n[True], n[True] + n[False], n[None]) for id, n in counts.items()}


def _rates(entries: list[_Entry], groups_of: Callable[[_Entry], Iterable[_K]]) -> dict[_K, Rate]:
    groups: dict[_K, list[_Entry]] = defaultdict(list)
    for entry in entries:
        for group in groups_of(entry):
            groups[group].append(entry)
    return {group: rate for group, members in groups.items() if (rate := pass_rate(_scores(members).values()))}


def _generations(entries: list[_Entry]) -> list[Generation]:
    lineages: dict[int | None, dict[int, float]] = defaultdict(dict)
    for (generation, lane), rate in _rates(entries, lambda e: [(e.generation, e.lane)]).items():
        lineages[generation][lane] = rate.value
    pooled = _rates(entries, lambda e: [] if e.generation is None else [e.generation])
    return [Generation(number, pooled[number], lineages[number]) for number in sorted(pooled)]


def _models(attempts: list[Attempt]) -> dict[str, ModelUse]:
    """The one with the most calls comes first. A cost is unknown if any part of it is."""
    uses: dict[str, list[ModelUse]] = defaultdict(list)
    for name, use in (pair for attempt in attempts for pair in attempt.models.items()):
        uses[name].append(use)
    totals = {
        name: ModelUse(
            calls=sum(use.calls for use in each),
            prompt_tokens=sum(use.prompt_tokens for use in each),
            completion_tokens=sum(use.completion_tokens for use in each),
            cost_usd=None if any(use.cost_usd is None for use in each) else sum(use.cost_usd or 0 for use in each),
        )
        for name, each in uses.items()
    }
    return dict(sorted(totals.items(), key=lambda pair: -pair[1].calls))


def _cost(run: Run) -> Cost:
    known = [attempt.cost_usd for attempt in run.attempts if attempt.cost_usd is not None]
    unknown = len(run.attempts) - len(known)
    usd = max(run.spent_usd, sum(known))
    return Cost(
        # Attempts that failed before any model call cost a known 0, which says nothing of the rest.
        usd=None if unknown and not usd else usd,
        complete=not unknown and all(attempt.cost_final for attempt in run.attempts),
        unknown_attempts=unknown,
        prompt_tokens=_total(attempt.prompt_tokens for attempt in run.attempts),
        completion_tokens=_total(attempt.completion_tokens for attempt in run.attempts),
    )


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _time(run: Run) -> Time:
    elapsed, reached = 0.0, float("-inf")
    for start, seconds in sorted((attempt.started_at.timestamp(), attempt.seconds) for attempt in run.attempts):
        elapsed += max(0.0, start + seconds - max(start, reached))
        reached = max(reached, start + seconds)
    # An attempt that only checked kept work says nothing of how long the task takes.
    took = {attempt.attempt: attempt.seconds for attempt in run.attempts}
    each = [took.get(attempt.work_of, attempt.seconds) for attempt in run.results if attempt.outcome.scored]
    return Time(elapsed, median(each) if each else None, max(each, default=None))
