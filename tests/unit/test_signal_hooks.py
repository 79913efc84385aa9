"""The patch that lets a rank see its signals. tests/core/test_signals.py runs it in real ranks."""

import _signal
import platform

import pytest

from ddp_launcher.compat.signal_hooks import watch_signals
from ddp_launcher.errors import LauncherError

pytestmark = pytest.mark.matrix


def test_a_python_without_the_private_name_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(LauncherError) as refusal:
        patch.delattr(_signal, "getsignal")
        watch_signals([], print)
    assert f"Python {platform.python_version()}, which has no _signal.getsignal" in str(refusal.value)
