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


def test_memory_and_gpu_use_are_columns_that_take_no_name_from_the_user(tmp_path):
    used = {"peak_memory_mb": 300, "peak_gpu_memory_mb": 2000, "gpu_use_percent": 35}
    jobs = [{"overrides": [f"seed={seed}"], "metrics": {"gpu_use_percent": 1}} for seed in range(3)]
    write_sweep(tmp_path, [jobs[0] | used, jobs[1] | used | {"peak_memory_mb": 500}, jobs[2]])
    names = "peak_memory_mb", "peak_gpu_memory_mb", "usage.gpu_use_percent", "gpu_use_percent"
    rows = [*load_results(tmp_path), *load_results(tmp_path, mean_over="seed")]
    assert [[row[name] for name in names] for row in rows] == [
        [300, 2000, 35, 1],
        [500, 2000, 35, 1],
        [None, None, None, 1],
        [400, 2000, 35, 1],
    ]
