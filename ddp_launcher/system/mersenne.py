"""Telling whether a Mersenne Twister was seeded. Python's `random` keeps no record of that, but its state shows it.

Seeding repeats the seed's few words until they fill the state, and mixes them in. An unseeded generator starts from
624 random words instead. Both the mixing and later draws can be undone, which brings the repeats to light.
"""

import functools

_WORDS, _MASK, _TOP_BIT = 624, 0xFFFFFFFF, 0x80000000


@functools.lru_cache(maxsize=1)
def was_seeded(state: tuple[int, ...], most_draws: int) -> bool:
    """Looks back over at least `most_draws` calls of `random()`. Undoing a refill takes half a millisecond."""
    words = list(state[:_WORDS])
    for _ in range(2 * most_draws // _WORDS + 2):
        if _has_repeating_key(words):
            return True
        if words[0] == _TOP_BIT:  # seeding leaves this word, so nothing has been drawn
            return False
        _undo_refill(words)
    return False


def _has_repeating_key(words: list[int]) -> bool:
    """Undoes the two passes of the reference code's `init_by_array` for the first few words."""

    def mix(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _MASK

    start = [19650218]
    for index in range(1, 64):
        start.append((mix(start[-1], 1812433253) + index) & _MASK)
    first_pass = {index: (words[index] + index) & _MASK ^ mix(words[index - 1], 1566083941) for index in range(3, 64)}
    key = [(first_pass[index] - (start[index] ^ mix(first_pass[index - 1], 1664525))) & _MASK for index in range(4, 64)]
    return len(key) - len(set(key)) >= 3  # one repeat could be chance


def _undo_refill(words: list[int]) -> None:
    def untwist(word: int) -> int:
        return (word ^ 0x9908B0DF) << 1 | 1 if word & _TOP_BIT else word << 1

    for index in reversed(range(_WORDS)):
        top = untwist(words[index] ^ words[(index + 397) % _WORDS]) & _TOP_BIT
        words[index] = top | untwist(words[index - 1] ^ words[(index + 396) % _WORDS]) & ~_TOP_BIT
