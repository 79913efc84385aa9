"""The leader's own machine as a node. A sweep on one machine has no other."""

import contextlib
import signal

from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.node.node import MakeNode
from ddp_launcher.protocol import NodeInfo, Stop


def connect(loop: Loop, info: NodeInfo, make_node: MakeNode, grace_s: float, resources: contextlib.ExitStack) -> None:
    node = make_node(info, lambda envelope: loop.post(Coordinator.on_event, info.name, envelope), loop.crash)
    resources.callback(node.close, Stop(signal.SIGTERM, grace_s))
    loop.post(Coordinator.add_node, info, node.send)
