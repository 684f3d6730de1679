"""The statistics of a profile, as pure functions. Tasks are independent; rollouts of one task are not."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)
_T_SMALL = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445, 5: 2.570582}


def differ(a: float, b: float) -> bool:
    """Whether two rewards differ by more than rounding, a trip through float32 included."""
    return not math.isclose(a, b, rel_tol=2e-7, abs_tol=1e-9)


def reaches(reward: float, bar: float) -> bool:
    return reward > bar or not differ(reward, bar)


def student_t(degrees: int) -> float:
    """The 97.5% point of Student's t, by its Cornish-Fisher series where that is good to four places."""
    if degrees in _T_SMALL:
        return _T_SMALL[degrees]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def mean_interval(tasks: Sequence[Sequence[float]], low: float, high: float) -> list[float] | None:
    """A 95% interval for the mean of all rewards, given each task's own. One task is too few for any.

    This is Wilson's interval on the reward scale `low` to `high`, at the sample size that the variance
    between tasks implies. With many tasks it is the usual clustered t interval. With few, or near an
    end of the scale, it neither leaves the scale nor shrinks to a point.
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
    clustered = math.fsum(((math.fsum(task) - mean * len(task)) / span) ** 2 for task in tasks)
    independent = math.fsum(((reward - mean) / span) ** 2 for task in tasks for reward in task)
    # A few tasks can agree by luck. They never say more than as many independent rollouts would.
    variance = max(clustered * n / (n - 1), independent) / count**2
    p = (mean - low) / span
    if p * (1 - p) <= 0:
        return [least, most]
    t = student_t(n - 1)
    pull = t**2 * variance / (p * (1 - p))
    centre = (p + pull / 2) / (1 + pull)
    half = math.sqrt(t**2 * variance + pull**2 / 4) / (1 + pull)
    return [low + span * max(0.0, centre - half), low + span * min(1.0, centre + half)]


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
