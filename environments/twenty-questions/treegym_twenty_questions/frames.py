"""The words that may stand around a guess. They speak of guessing, and say nothing about the secret.

    Well, I am pretty sure that it is   a         dog    I think
    opening                             article   name   closing

An opening or a closing is any run of the phrases listed here. So "bigger than a dog", "not a dog" and
"a hot dog" do not name a dog.
"""

import functools
from collections.abc import Sequence

from treegym_twenty_questions import words

_EITHER_SIDE = """
    ok okay so then well hm hmm hmmm um uh ah aha oh alright now finally please yes wait hey sure thanks
    i im ill id ive my me you your youre youve it its that thats this is isnt are arent am was were be
    do did does have has would could might must will can may
    think thinking thought guess guessing believe suspect reckon bet suppose say saying know hope mean
    answer word secret choice pick picked choose chose chosen final best last next first one again
    maybe perhaps possibly probably likely definitely certainly surely obviously clearly actually really
    right correct correctly true instead after_all by_any_chance by_chance for_sure of_course final_answer
    the_answer the_word the_secret the_thing the_one the_right the_correct the_final the_object the_item
    thinking_of/about in_mind looking_for get_it got_it yes/right/correct_or_no/not/wrong yes_no y_n
    i_win this_time
"""
_OPENING = """
    he she they these theyre theres hes shes we what whats here heres there who itd itll thatd
    and but or_maybe also just only simply specifically exactly indeed in_fact therefore thus hence anyway
    great good got gotta gonna wanna going want ready like_to have_to has_to got_to to lets let
    id/would_like if whether most almost very pretty fairly quite highly reasonably certain confident positive
    convinced safe fair possible wonder wondering assume figure imagine conclude deduce propose predict submit
    guessed try trying make take venture hazard offer confirm tell ask asking happen happens seem seems
    appears appear turns_out leaves call called named known_as answered meant selected select
    go/going/stick/sticking/went_with/for settle/settling/bet/betting_on money/bet_is_on moneys_on
    think/thought_of talking/asking_about referring_to leaning_towards/toward how/what_about points/point_to
    sounds/looks/seems/feels_like feel/feeling_like lock/locking_in right/correct_in describing picturing
    a_guess/hunch/feeling/stab/shot/chance/try stab/shot_at shot_in_the_dark a/an_wild/final/educated_guess
    wild/educated/random/lucky/quick/another/new/second/third_guess/try one_more time_to/for in_that_case
    gut_says/feeling/tells hunch question q turn round attempt player guesser assistant response solution
    conclusion prediction name boxed text textbf json the/this/your_mystery/hidden/target in_question
    thing object item noun the_name name_of the_solution the_most the_only the_noun come/comes_to_mind
    by_elimination by_process_of_elimination
"""
# "Does it have a horse?" and "Can you make a cake?" are questions.
_NEVER_LAST = (
    "have has got do does did can could would will might must may make take want know tell call offer"
)
_ARTICLES = "a an the some a/the_pair/set_of pair_of"
_MOST_WORDS = 60
_LONGEST_PHRASE = 5


def _phrases(listing: str) -> frozenset[tuple[str, ...]]:
    return frozenset(phrase for entry in listing.split() for phrase in words.expand(entry.split("_")))


_CLOSINGS = _phrases(_EITHER_SIDE)
_BEFORE_NAME = _phrases(_ARTICLES)


@functools.lru_cache(maxsize=256)
def _openings(category: str) -> frozenset[tuple[str, ...]]:
    kinds = (words.split(category), words.split(category)[-1:], *([kind] for kind in words.KINDS))
    owners = ("the", "this", "your", "secret", "mystery")
    return _CLOSINGS | _phrases(_OPENING) | {(owner, *kind) for owner in owners for kind in kinds}


def _reach(parts: Sequence[str], start: int, phrases: frozenset[tuple[str, ...]]) -> set[int]:
    """Every place at which a run of phrases from `start` can end."""
    ends = {start}
    for at in range(start, len(parts)):
        if at in ends:
            last = min(len(parts), at + _LONGEST_PHRASE)
            ends |= {end for end in range(at + 1, last + 1) if tuple(parts[at:end]) in phrases}
    return ends


def is_empty(text: str, category: str) -> bool:
    """Whether it is all frame, as "Am I right?" is."""
    parts = words.split(text)
    return len(parts) <= _MOST_WORDS and len(parts) in _reach(parts, 0, _openings(category))


def names_in(text: str, category: str) -> list[list[str]]:
    """Each run of words that is left when a frame is taken away. The shortest comes first."""
    parts = words.split(text)
    if len(parts) > _MOST_WORDS:
        return []
    starts = _reach(parts, 0, _openings(category))
    if parts[-2:] != ["in", "mind"]:
        starts -= {at + 1 for at, word in enumerate(parts) if word in _NEVER_LAST.split()}
    starts |= {at + len(art) for at in starts for art in _BEFORE_NAME if tuple(parts[at:][: len(art)]) == art}
    ends = [end for end in range(1, len(parts) + 1) if len(parts) in _reach(parts, end, _CLOSINGS)]
    spans = sorted((end - start, start) for start in starts for end in ends if start < end)
    return [parts[start : start + length] for length, start in spans]
