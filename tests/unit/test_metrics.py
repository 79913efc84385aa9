"""`log_metrics` in a script that no sweep has started."""

from ddp_launcher import log_metrics


def test_outside_a_sweep_nothing_happens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_metrics({"loss": "not even looked at"})
    assert not list(tmp_path.iterdir())
