"""The final table, `hydra-ddp status` and `load_results`."""

import math

from ddp_launcher import load_results
from report.stored_sweep import write_sweep


def test_overrides_have_the_types_that_hydra_gives_them(tmp_path):
    overrides = ["a=1", "+b=1e-3", "++c=true", "d=null", "e='1'", "f=[1,x]", "g={k:2}", "db/engine=pg", "h=-inf", "~i"]
    write_sweep(tmp_path, [{"overrides": overrides}])
    expected = {"a": 1, "b": 0.001, "c": True, "d": None, "e": "1", "f": [1, "x"], "g": {"k": 2}, "db/engine": "pg"}
    expected |= {"h": -math.inf, "~i": True}
    (row,) = load_results(tmp_path)
    assert repr({name: row[name] for name in expected}) == repr(expected)


def test_values_of_one_name_keep_their_own_columns(tmp_path):
    write_sweep(tmp_path, [{"overrides": ["lr=1", "status=a"], "value": {"lr": 2}, "metrics": {"lr": 3}}])
    (row,) = load_results(tmp_path)
    assert [row[name] for name in ("lr", "returned.lr", "logged.lr")] == [1, 2, 3]
    assert (row["status"], row["override.status"]) == ("done", "a")
