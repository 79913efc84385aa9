"""What a sweep needs from a backend."""

from collections.abc import Mapping
from typing import Any, Protocol

from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.store.sweep_folder import SweepFolder


class Backend(Protocol):
    placer: Placer[JobState]
    job_defaults: Mapping[str, Any]  # for job settings that the config leaves open
    lacking_variables: Mapping[str, str]  # the leader's, which ranks do not inherit

    def nodes_for(self, demand: Demand) -> list[NodeInfo]:
        """Those that such a job is checked against before it is submitted."""

    def connect(self, loop: Loop, folder: SweepFolder) -> None:
        """From now on, add nodes to the coordinator, carry their messages, and say when one is lost."""
