"""The leader's side of a launcher's arrival. Nothing is unpickled here: the launcher first proves the key."""

import json
import logging
from dataclasses import dataclass

from ddp_launcher.backends.peers import key as keys
from ddp_launcher.backends.peers.link import Link
from ddp_launcher.backends.peers.meeting import Meeting
from ddp_launcher.backends.peers.members import Member

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arrival:
    member: Member
    link: Link
    via: str  # the leader's address that it came by


class Door:
    def __init__(self, meeting: Meeting, key: keys.Key) -> None:
        self._meeting, self._key = meeting, key  # the store's server lasts as long as this reference
        self._hellos = 0
        self._links: set[str] = set()
        meeting.store.set(f"{meeting.session}/proof", key.seal(f"{meeting.session}/proof", b""))  # type: ignore[arg-type]

    @property
    def turned_away(self) -> int:
        return self._hellos - len(self._links)

    def next_arrival(self) -> Arrival | None:
        """It does not wait for one."""
        store, session = self._meeting.store, self._meeting.session
        while store.check([place := f"{session}/hello/{self._hellos + 1}"]):
            self._hellos += 1
            if (data := self._key.open(session, store.get(place))) is None:
                log.warning(f"Turned away a launcher with another key. {keys.ADVICE}")
            elif (hello := json.loads(data))["link"] not in self._links:
                self._links.add(hello["link"])
                link = Link(store, self._meeting.new_client(), self._key, hello["link"], leads=True)
                return Arrival(Member(**hello["member"]), link, hello["via"])
        return None

    def close(self) -> None:
        self._meeting.store.set(f"{self._meeting.session}/full", "yes")
