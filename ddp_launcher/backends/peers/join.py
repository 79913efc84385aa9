"""Bringing a sweep's launchers together. Nothing is unpickled here: both sides first prove the key."""

import dataclasses
import json
import logging
import os
import secrets
import time

from ddp_launcher.backends.peers import key as keys
from ddp_launcher.backends.peers.door import Door
from ddp_launcher.backends.peers.leader import Followers
from ddp_launcher.backends.peers.link import Link
from ddp_launcher.backends.peers.meeting import Meeting, meetings
from ddp_launcher.backends.peers.members import Member, check_agreement
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous import Rendezvous, open_rendezvous
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.peers import Finish
from ddp_launcher.system import network

log = logging.getLogger(__name__)


def join(plan: Plan, me: Member) -> Followers | Link:
    """The leader gets its followers, and a follower its link to the leader."""
    key = keys.load_key(os.environ)
    rendezvous = open_rendezvous(plan)
    if plan.rank == 0 or plan.task is None:
        log.info(f"{me} meets the other launchers at {rendezvous}")
    try:
        for meeting in meetings(rendezvous):
            if meeting.leads:
                return _gather(rendezvous, meeting, key, me)
            if link := _report(rendezvous, meeting, key, me):
                rendezvous.close()
                if plan.task is None:
                    log.info(f"{me} has joined the leader at {meeting.host}")
                return link
    except BaseException:
        rendezvous.close()
        raise
    raise AssertionError("meetings() ends only by raising")


def _report(rendezvous: Rendezvous, meeting: Meeting, key: keys.Key, me: Member) -> Link | None:
    store, session, plan = meeting.store, meeting.session, rendezvous.plan
    if store.check([f"{session}/full"]):
        rendezvous.obstacle = "the sweep there had started without this node"
        return None  # it may be the last sweep's leader, about to make way for ours
    address = plan.local_addr or network.own_address_towards(meeting.host, store.port) or me.address
    name = f"{session}/{secrets.token_hex(12)}"
    hello = {
        "member": dataclasses.asdict(dataclasses.replace(me, address=address)),
        "link": name,
        "via": meeting.host,
    }
    place = f"{session}/hello/{store.add(f'{session}/arrivals', 1)}"
    store.set(place, key.seal(session, json.dumps(hello).encode()))  # type: ignore[arg-type]
    if key.open(f"{session}/proof", store.get(f"{session}/proof")) is None:
        raise LauncherError(f"The leader at {meeting.host} has another key than {me.host}. {keys.ADVICE}")
    return Link(store, meeting.new_client(), key, name, leads=False)


def _gather(rendezvous: Rendezvous, meeting: Meeting, key: keys.Key, me: Member) -> Followers:
    plan, door = rendezvous.plan, Door(meeting, key)
    followers = Followers(plan, dataclasses.replace(me, address=meeting.host), rendezvous, door)
    deadline = time.monotonic() + plan.join_timeout_s
    last_call = deadline
    try:
        while (now := time.monotonic()) < deadline:
            count = len(followers.members)
            last_call = deadline if count < plan.fewest else min(last_call, now + plan.last_call_s)
            if count >= plan.most or now >= last_call:
                followers.call_roll()
                if len(followers.members) == count:
                    break
            if arrival := door.next_arrival():
                followers.admit(arrival)
            else:
                time.sleep(0.01)
        if not plan.takes_late_nodes:
            door.close()
        check_agreement(followers.members)
        _check_count(rendezvous, followers.members, door.turned_away)
    except BaseException as error:
        followers.finish(Finish(1, str(error) or "The leader was interrupted."))
        raise
    rendezvous.gathered()
    return followers


def _check_count(rendezvous: Rendezvous, members: list[Member], turned_away: int) -> None:
    plan = rendezvous.plan
    came = ", ".join(map(str, members))
    if len(members) < plan.fewest:
        ranks = {member.rank for member in members}
        missing = [] if None in ranks else [str(rank) for rank in range(plan.most) if rank not in ranks]
        raise LauncherError(
            f"Only {len(members)} of {plan.fewest} launchers came to {rendezvous} "
            f"within {plan.join_timeout_s:g} s: {came}."
            + (f" Missing ranks: {', '.join(missing)}." if missing else "")
            + (" That address takes launchers of this machine only." if plan.one_machine and not plan.task else "")
            + (f" {turned_away} more had another key." if turned_away else "")
        )
    if len(members) < plan.most:
        log.warning(f"Starting with the {len(members)} of up to {plan.most} nodes that came: {came}. Others may join")
