"""Bringing a sweep's launchers together."""

import dataclasses
import logging
import os
import socket

from ddp_launcher.backends.peers import key as keys
from ddp_launcher.backends.peers.find_leader import Announcement, lead_or_follow
from ddp_launcher.backends.peers.leader import Followers
from ddp_launcher.backends.peers.link import Link, LinkLost, WrongKey
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous import open_rendezvous
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.peers import Hello, Member, ToFollower, ToLeader

log = logging.getLogger(__name__)

_CONNECT_S = 2

Joined = Followers | Link[ToLeader, ToFollower]


def join(plan: Plan, me: Member) -> Joined:
    """The leader gets its followers, and a follower its link to the leader."""
    key = keys.load_key(os.environ)
    rendezvous = open_rendezvous(plan)

    def lead(announcement: Announcement) -> Joined:
        followers = Followers(rendezvous, announcement, key, me)
        followers.gather()
        return followers

    def follow(host: str, port: int, session: str) -> Joined | None:
        try:
            connection = socket.create_connection((host, port), _CONNECT_S)
            address = plan.local_addr or connection.getsockname()[0]
            link = Link[ToLeader, ToFollower](connection, key, session, plan, leads=False)
        except WrongKey:
            raise LauncherError(f"The leader at {host} has another key than {me.host}. {keys.ADVICE}") from None
        except (OSError, LinkLost):
            return None  # the address may be the previous sweep's, which our leader is about to replace
        link.send(Hello(dataclasses.replace(me, address=address), host))
        rendezvous.close()
        if plan.task is None:
            log.info(f"{me} has joined the leader at {host}")
        return link

    if plan.rank == 0 or plan.task is None:
        log.info(f"{me} meets the other launchers at {rendezvous}")
    try:
        return lead_or_follow(rendezvous, lead, follow)
    except BaseException:
        rendezvous.close()
        raise
