"""One placement group, from the request to its return. While it is pending, Ray's autoscaler sees it as demand."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ddp_launcher.backends.ray.agents import Agents, NodeGone
from ddp_launcher.coordinator.grants import Grant, Shape
from ddp_launcher.coordinator.placement import Part

_POLL_S = 0.2
_EXPLAIN_WAIT_AFTER_S = 2


class GroupRequest:
    def __init__(self, shape: Shape, bundle: dict[str, float], agents: Agents) -> None:
        self.shape, self._bundle, self._agents = shape, bundle, agents
        self._is_over = threading.Event()

    def give_back(self) -> None:
        self._is_over.set()

    def hold(self, on_delay: Callable[[str], None], on_grant: Callable[[Grant], None]) -> None:
        """Asks Ray for the group, and keeps it until `give_back`. Returns early if a node is lost before the grant."""
        with contextlib.suppress(NodeGone), contextlib.ExitStack() as held:
            group = ray.util.placement_group([self._bundle] * self.shape.nodes, strategy="STRICT_SPREAD")
            held.callback(ray.util.remove_placement_group, group)
            if not self._wait([group.ready()], lambda: on_delay(self._describe_wait())):
                return
            by_bundle = ray.util.placement_group_table(group)["bundles_to_node_id"]
            node_ids = [by_bundle[index] for index in range(self.shape.nodes)]
            probes = [self._probe(group, index) for index in range(self.shape.nodes)] if self.shape.devices else []
            names = [held.enter_context(self._agents.serving(node_id)) for node_id in node_ids]
            if not self._wait(probes, lambda: None):
                return
            try:
                found = ray.get(probes) if probes else [(node_id, []) for node_id in node_ids]
            except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError):
                return
            if [node_id for node_id, _ in found] != node_ids:
                return  # Ray has moved the group off a node that died
            parts = (Part(name, self.shape.ranks, tuple(ids)) for name, (_, ids) in zip(names, found, strict=True))
            on_grant(Grant(self.shape, tuple(parts)))
            self._is_over.wait()

    def _probe(self, group: Any, index: int) -> Any:
        """The group reserves particular GPUs, and only a task in it learns which."""
        strategy = PlacementGroupSchedulingStrategy(group, index)
        return _probe_task.options(num_gpus=self.shape.devices, scheduling_strategy=strategy).remote()

    def _wait(self, references: list[Any], on_delay: Callable[[], None]) -> bool:
        """Returns False if the group is given back first."""
        explain_at = time.monotonic() + _EXPLAIN_WAIT_AFTER_S
        while references and ray.wait(references, num_returns=len(references), timeout=_POLL_S)[1]:
            if self._is_over.is_set():
                break
            if time.monotonic() > explain_at:
                explain_at += 30
                on_delay()
        return not self._is_over.is_set()

    def _describe_wait(self) -> str:
        fitting = count_fitting(node_totals(), self._bundle)
        needs = ", ".join(f"{amount:g} {name}" for name, amount in self._bundle.items())
        why = (
            "Others are using them." if fitting >= self.shape.nodes else f"Only {fitting} of its nodes are that large."
        )
        return f"A job waits until Ray grants {self.shape.nodes} node(s) with {needs} each. {why}"


def node_totals() -> list[dict[str, float]]:
    """The resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def count_fitting(totals: list[dict[str, float]], needs: dict[str, float]) -> int:
    return sum(all(total.get(name, 0) >= need for name, need in needs.items()) for total in totals)


def _find_gpus() -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["GPU"]


_probe_task = ray.remote(num_cpus=0, max_calls=0)(_find_gpus)  # by default, each task with GPUs costs a new worker
