"""The clock and the dice."""

import heapq
import itertools
import random

LONGEST_S = 3000


class World:
    def __init__(self, seed, is_traced=False):
        self.random, self.now, self.is_traced = random.Random(seed), 0.0, is_traced
        self.seen = set()  # the kinds of trouble that this schedule has reached
        self.ids = itertools.count(1)
        self._agenda = []

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return choices[int(self.random.random() * len(choices))]

    def up_to(self, seconds):
        return self.random.random() * seconds

    def at(self, when, action, *args):
        heapq.heappush(self._agenda, (when, next(self.ids), action, args))

    def after(self, delay_s, action, *args):
        self.at(self.now + delay_s, action, *args)

    def trace(self, *parts):
        if self.is_traced:
            print(f"{self.now:8.3f}", *parts)

    def run(self):
        """Until nothing is due any more."""
        while self._agenda:
            self.now, _, action, args = heapq.heappop(self._agenda)
            assert self.now < LONGEST_S, "the sweep does not end"
            action(*args)


class Wire:
    """Keeps its messages in order, and is sometimes slow."""

    def __init__(self, world):
        self.world, self.free_at = world, 0

    def send(self, deliver, *args):
        world = self.world
        delay_s = world.up_to(world.pick(1, 2, 8) if world.chance(0.02) else 0.01)
        self.free_at = max(self.free_at, world.now + delay_s)
        world.at(self.free_at, deliver, *args)
