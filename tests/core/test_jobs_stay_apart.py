"""Fixed ports, and code that is edited during a sweep."""

from harness import free_ports

FIXED = """
    def total(rank, x, **where):
        # So that each job's rank 0 is there first with the other job's rank 1.
        if rank != JOB % 2:
            wait_for(f"first{JOB ^ 1}")
        touch(f"first{JOB}")
        dist.init_process_group("gloo", rank=rank, world_size=2, **where)
        value = torch.tensor(x)
        dist.all_reduce(value)
        note(total=value.item())
        dist.destroy_process_group()

    def by_variable(rank, x, port):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        total(rank, x)

    def by_url(rank, x, port):
        total(rank, x, init_method=f"tcp://127.0.0.1:{port}")

    def by_file(rank, x, port):
        total(rank, x, init_method=f"file://{HERE}/meeting")
"""


def test_ranks_that_name_a_fixed_address(app):
    app.write("globals()[cfg.how](RANK, cfg.x, cfg.port)", top=FIXED, torch=True)
    app.run("+how=by_variable,by_url,by_file", "+x=1,100", f"+port={free_ports(1)}", nproc_per_node=2, n_jobs=2)
    assert app.facts("total") == [2, 2, 200, 200] * 3


def test_spawned_workers_that_name_a_fixed_port_as_in_pytorchs_tutorial(app):
    app.write("torch.multiprocessing.spawn(by_variable, (cfg.x, cfg.port), nprocs=2)", top=FIXED, torch=True)
    app.run("+x=1,100", f"+port={free_ports(1)}", n_jobs=2)
    assert app.facts("total") == [2, 2, 200, 200]


def test_a_store_on_a_fixed_port_takes_no_other_jobs_rank(app):
    app.write(
        """
        if JOB:
            wait_for("open")
        try:
            store = dist.TCPStore("127.0.0.1", cfg.port, 2, JOB != 1, wait_for_workers=False)
        finally:
            touch(f"tried{JOB}" if JOB else "open")
        wait_for("tried1", "tried2")
        """,
        torch=True,
    )
    app.run("+x=0,1,2", f"+port={free_ports(1)}", n_jobs=3, code=1)
    assert app.statuses() == ["done", "failed", "failed"]
    assert "belongs to another job" in app.records()[1]["failure"]
    for job in "12":
        assert "MASTER_PORT" in (app.sweep_dir / job / "failure.txt").read_text()


def test_waiting_jobs_run_the_modules_as_they_were(app):
    for name in ("early", "lab/late", "lab/deleted", "lab/in_child"):
        app.file(f"{name}.py", "def version():\n    return 'old'\n")
    app.write(
        """
        if JOB == 0:
            for name in ("early", "lab/late", "lab/in_child"):
                (HERE / f"{name}.py").write_text("def version():\\n    return 'edited'\\n")
            (HERE / "lab/deleted.py").unlink()
            return None
        from lab import deleted, in_child, late
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            child = pool.apply(in_child.version)
        return [early.version(), late.version(), deleted.version(), child, "old" in inspect.getsource(late.version)]
        """,
        top="import early, inspect, multiprocessing",
    )
    assert app.run("+x=0,1,2", n_jobs=1).count("early.py has changed since the sweep began") == 1
    assert app.values()[1:] == [["old"] * 4 + [True]] * 2
