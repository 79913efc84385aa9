"""A job's memory and GPU use: from samples to its record, and to the advice on `jobs_per_device`."""

import re

import pytest

from ddp_launcher.node.cards import Load
from ddp_launcher.node.supervisor.usage import GpuSamples, ProcessMemory, memory_of_all, peak_memory
from ddp_launcher.protocol.node import GpuUsage, Usage
from ddp_launcher.store.record import JobRecord
from ddp_launcher.sweep.usage import set_usage
from report.stored_sweep import table_of, write_sweep

GB = 2**30


def test_libraries_that_other_jobs_share_count_once_and_in_full():
    ranks = [ProcessMemory(rss=300 + own, pss=300 // 10 + own, uss=own) for own in (50, 70)]
    assert memory_of_all(ranks) == 300 + 50 + 70


def test_each_ranks_dataset_counts_once_however_many_workers_share_it():
    ranks_and_workers = [ProcessMemory(rss=1000, pss=1000 // 4, uss=0)] * 4 * 2
    assert memory_of_all(ranks_and_workers) == 2000


@pytest.mark.parametrize("sampled, seconds, peak", [(0, 0.1, 700), (900, 1, 900), (450, 60, 500), (650, 60, 650)])
def test_the_kernels_peaks_fill_in_for_what_samples_miss(sampled, seconds, peak):
    assert peak_memory(sampled, rank_peaks=[300, 500], inherited=100, seconds=seconds) == peak


def card(by_pid, busy, name="a", unlisted=0):
    return Load(
        name, {pid: size * GB for pid, size in by_pid.items()}, (sum(by_pid.values()) + unlisted) * GB, 16 * GB, busy
    )


@pytest.mark.parametrize(
    "samples, expected",
    [
        ([[card({1: size, 2: 1}, busy)] for size, busy in ((1, 10), (3, 20), (2, 60))], (4096, 30, 1)),
        ([[card({1: 2}, 10), card({2: 3}, 30, "b"), card({9: 8}, 100, "c")]] * 3, (3072, 20, 2)),
        ([[card({1: 2, 9: 1}, 100)]] + [[card({1: 2}, 10)]] * 20, (2048, 10, 1)),
        ([[card({1: 2, 9: 1}, 100)]] * 3 + [[card({1: 2}, 10)]] * 3, (2048, None, 1)),
        ([[card({1: 2}, 100, unlisted=4)]] * 3, (2048, None, 1)),
        ([[card({1: 2}, None)]] * 3, (2048, None, 1)),
        ([[], [], [card({1: 2}, 50)]], (2048, None, 1)),
        ([[card({70001: 2}, 50)]] * 3, None),
        ([[card({1: 0}, 50)]] * 3, None),
    ],
    ids=[
        "alone",
        "two_cards",
        "briefly_shared",
        "shared",
        "other_container",
        "mig",
        "too_short",
        "hosts_pids",
        "no_sizes",
    ],
)
def test_a_gpu_figure_is_the_jobs_own_or_missing(samples, expected):
    gpu = GpuSamples()
    for loads in samples:
        gpu.add(loads, pids={1, 2}, seconds=1)
    assert gpu.summary() == (expected and GpuUsage(expected[0], 16384, *expected[1:]))


ONE_CARD, THREE_CARDS = Usage(100, GpuUsage(900, 8000, 10, 1)), Usage(200, GpuUsage(700, 4000, 50, 3))


@pytest.mark.parametrize(
    "nodes, expected",
    [
        ([ONE_CARD, THREE_CARDS], (300, 900, 8000, 40)),
        ([ONE_CARD, Usage(200, GpuUsage(700, 4000, None, 3))], (300, 900, 8000, None)),
        ([ONE_CARD, Usage(200, None)], (300, None, None, None)),
        ([ONE_CARD], (None, None, None, None)),
    ],
)
def test_a_job_has_a_figure_only_if_all_its_nodes_have_one(nodes, expected):
    job = JobRecord("0", 0, [], "", "", hosts=["a", "b"])
    set_usage(job, nodes)
    assert (job.peak_memory_mb, job.peak_gpu_memory_mb, job.gpu_total_memory_mb, job.gpu_use_percent) == expected


def gpu_job(memory_mb=1000, use=20, **fields):
    figures = {"peak_memory_mb": 300, "peak_gpu_memory_mb": memory_mb, "gpu_use_percent": use}
    return {"devices": ["0"], "gpu_total_memory_mb": 10_000, **figures, **fields}


@pytest.mark.parametrize(
    "jobs, count",
    [
        ([gpu_job()] * 9, 5),
        ([gpu_job()] * 9 + [gpu_job(2500, None, status="pruned")], 3),
        ([gpu_job()] * 2, 2),
        ([gpu_job(), gpu_job(devices=["1"])], None),
        ([gpu_job(), gpu_job(use=70)], None),
        ([gpu_job(), gpu_job(4500)], None),
        ([gpu_job(), gpu_job(use=None)], None),
        ([gpu_job(), gpu_job(status="failed", failure="rank 0 raised OutOfMemoryError: CUDA out of memory")], None),
        ([{}, {}], None),
    ],
)
def test_jobs_per_device_is_suggested_only_if_all_jobs_would_fit(tmp_path, jobs, count):
    write_sweep(tmp_path, jobs)
    assert re.findall(r"hydra.launcher.jobs_per_device=(\d+)", table_of(tmp_path)) == [str(count)] * bool(count)


def test_the_table_shows_usage_with_units(tmp_path):
    write_sweep(tmp_path, [gpu_job(2048, value=1), {}])
    head, _, row, *_ = (" ".join(line.split()) for line in table_of(tmp_path).splitlines())
    assert (head, row) == ("job status time value peak RAM peak VRAM GPU use", "0 done 1.0s 1 300 MB 2.0 GB 20%")
