"""What the ranks of one attempt have reported so far, and what follows from that."""

from collections import Counter
from dataclasses import dataclass, field

from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.protocol.node import Exited, Returned


@dataclass
class Ranks:
    world_size: int
    joins: Counter[int] = field(default_factory=Counter)  # how many process groups each rank has begun to form
    returned: dict[int, Returned] = field(default_factory=dict)  # only ranks that had not been asked to stop
    raised: set[int] = field(default_factory=set)
    finished: list[int] = field(default_factory=list)  # ranks that did their work and exited with code 0, in order

    @property
    def all_finished(self) -> bool:
        return len(self.finished) == self.world_size

    @property
    def peers_finished(self) -> bool:
        return len(self.finished) - (0 in self.finished) == self.world_size - 1

    @property
    def peers_returned(self) -> bool:
        return len(self.returned.keys() - {0}) == self.world_size - 1

    @property
    def formed_no_group(self) -> bool:
        return self.world_size > 1 and not any(returned.formed_group for returned in self.returned.values())

    def is_clean(self, exited: Exited) -> bool:
        """Whether the rank has done its work. Only rank 0 has a result to report, so others may call os._exit(0).

        Exit code 0 is not enough, since a script may catch the task's error.
        """
        has_done_its_work = exited.rank in self.returned or (exited.rank != 0 and not exited.stopped)
        return has_done_its_work and exited.code == 0 and exited.rank not in self.raised

    def slowest(self) -> int:
        """The rank to blame for a timeout: if possible, one that is still in its task."""
        running = set(range(self.world_size)) - set(self.finished)
        return min(running, key=lambda rank: (rank in self.returned, rank), default=0)

    def find_hopeless_join(self) -> Failure | None:
        """A rank that waits to form a group with a rank that has ended would wait for torch's 30-minute timeout."""
        ended = [*self.finished, *self.returned]
        if ended and (joining := sorted(self.joins.keys() - ended)):
            waiting, missing = max(joining, key=self.joins.__getitem__), min(ended, key=self.joins.__getitem__)
            if self.joins[missing] < self.joins[waiting]:
                return failures.from_early_end(missing, waiting)
        return None

    def explain(self, lost_peer: Failure, returned_before: int | None) -> Failure:
        """If no rank has failed, a connection error is blamed on a rank that called os._exit, or returned early."""
        left = next((rank for rank in self.finished if rank not in self.returned), returned_before)
        if left is None or lost_peer.raised is None:
            return lost_peer
        # gloo's error adds nothing. NCCL's may have another cause after all, such as the network.
        error = f"{lost_peer.raised.summary}\n{lost_peer.detail}" * ("nccl" in lost_peer.raised.summary.lower())
        return failures.from_early_end(left, lost_peer.raised.rank, error)
