"""The statistics of a profile, as pure functions. Tasks are independent; rollouts of one task are not."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)
# A whole task gives Clopper-Pearson for rewards of 0 and 1, which is wider than 95% needs. With half a
# task, a set whose few solvable tasks can all be missed is covered as little as 92% of the time.
_UNSEEN_TASK = 2 / 3


def differ(a: float, b: float) -> bool:
    """Whether two rewards differ by more than rounding, a trip through float32 included."""
    return not math.isclose(a, b, rel_tol=2e-7, abs_tol=1e-9)


def reaches(reward: float, bar: float) -> bool:
    return reward > bar or not differ(reward, bar)


def mean_interval(tasks: Sequence[Sequence[float]], low: float, high: float) -> list[float] | None:
    """A 95% interval for the mean of all rewards, given each task's own. One task is too few for any.

    On a hard set a few tasks hold all the success, and a sample that misses them shows no sign of it in
    its variance. So each end is a quantile of the Bayesian bootstrap over the tasks and a share of one
    more, which scores at that end of the scale `low` to `high`.
    """
    if (n := len(tasks)) < 2:
        return None
    least, most = min(map(min, tasks)), max(map(max, tasks))
    low, high = min(low, least), max(high, most)
    if not differ(least, most):
        # No task differed, which only bounds the share of unseen tasks that would.
        unseen = 1 - 0.025 ** (1 / n)
        return [least - unseen * (least - low), most + unseen * (high - most)]

    span, count = high - low, sum(map(len, tasks))
    mean = math.fsum(map(math.fsum, tasks)) / count
    # A task moves the mean in proportion to its number of rollouts.
    offsets = [(math.fsum(task) - mean * len(task)) * n / count / span for task in tasks]
    down = _upper_end([-offset for offset in offsets], (mean - low) / span)
    up = _upper_end(offsets, (high - mean) / span)
    return [max(low, mean - span * down), min(high, mean + span * up)]


def _upper_end(offsets: Sequence[float], unseen: float) -> float:
    """The 97.5% point of the mean of `offsets` and `unseen` under Dirichlet weights, from three moments."""
    weight = len(offsets) + _UNSEEN_TASK
    mean = (math.fsum(offsets) + _UNSEEN_TASK * unseen) / weight
    second, third = (
        math.fsum((offset - mean) ** power for offset in offsets) + _UNSEEN_TASK * (unseen - mean) ** power
        for power in (2, 3)
    )
    if (variance := second / (weight * (weight + 1))) < 1e-100:
        return 0.0
    skew = 2 * third / (weight * (weight + 1) * (weight + 2)) / variance**1.5
    # Wilson and Hilferty's quantile of a gamma distribution, multiplied out so as not to divide by the skew.
    step = (_Z - skew / 6) * skew / 6
    return max(0.0, mean + math.sqrt(variance) * ((_Z - skew / 6) * (1 + step + step**2 / 3)))


def _all_from(count: int, total: int) -> Iterable[float]:
    """C(count, k) / C(total, k) for k = 1 to total: the chance that k draws all come from `count`."""
    chance = 1.0
    for drawn in range(total):
        chance *= max(0, count - drawn) / (total - drawn)
        yield chance


def pass_rates(tasks: Iterable[tuple[int, int]]) -> tuple[list[float], list[float]]:
    """Unbiased pass@k and pass^k from k = 1, given (rollouts, solved), over the tasks with k rollouts."""
    kinds = Counter(tasks)
    longest = max((rollouts for rollouts, _ in kinds), default=0)
    some, every, counted = [0.0] * longest, [0.0] * longest, [0] * longest
    for (rollouts, solved), count in sorted(kinds.items()):
        chances = zip(_all_from(rollouts - solved, rollouts), _all_from(solved, rollouts), strict=True)
        for k, (none_solved, all_solved) in enumerate(chances):
            some[k] += count * (1 - none_solved)
            every[k] += count * all_solved
            counted[k] += count
    return (
        [total / count for total, count in zip(some, counted, strict=True)],
        [total / count for total, count in zip(every, counted, strict=True)],
    )


def ties(rewards: Iterable[float]) -> list[tuple[float, int]]:
    """Each distinct reward in rising order, with its count. Rounding makes no new reward."""
    found: list[tuple[float, int]] = []
    for reward in sorted(rewards):
        if found and not differ(found[-1][0], reward):
            found[-1] = (found[-1][0], found[-1][1] + 1)
        else:
            found.append((reward, 1))
    return found


def signal_by_group_size(tasks: Iterable[Sequence[float]], sizes: Sequence[int]) -> dict[int, float]:
    """For each size, the chance that a task's group of that many rollouts has rewards that differ.

    Up to a task's number of rollouts, this is unbiased. Beyond it, a task whose rollouts all agreed
    goes on drawing from a Polya urn fitted to all tasks: for rewards of 0 and 1, the beta-binomial.
    """
    kinds: Counter[tuple[tuple[int, ...], float | None]] = Counter()
    shares: defaultdict[float, float] = defaultdict(float)
    agreement = 0.0
    for rewards in tasks:
        if (n := len(rewards)) >= 2:
            tied = [(float(f"{value:.7g}"), count) for value, count in ties(rewards)]
            kinds[tuple(sorted(count for _, count in tied)), tied[0][0] if len(tied) == 1 else None] += 1
            agreement += sum(count * (count - 1) for _, count in tied) / (n * (n - 1))
            for value, count in tied:
                shares[value] += count / n
    if not (total := kinds.total()):
        return {}
    by_chance = math.fsum((share / total) ** 2 for share in shares.values())
    # How much more two rollouts of one task agree than two of different tasks, from 0 to 1.
    likeness = min(1.0, max(0.0, (agreement / total - by_chance) / (1 - by_chance))) if by_chance < 1 else 1.0

    def all_agree(counts: tuple[int, ...], value: float | None, size: int) -> float:
        n = sum(counts)
        if size <= n:
            return sum(math.comb(count, size) for count in counts) / math.comb(n, size)
        if value is None:
            return 0.0
        prior = (1 - likeness) * shares[value] / total
        return math.prod(
            (prior + likeness * seen) / (1 - likeness + likeness * seen) for seen in range(n, size)
        )

    return {
        size: max(0.0, 1 - math.fsum(count * all_agree(*kind, size) for kind, count in kinds.items()) / total)
        for size in sizes
    }
