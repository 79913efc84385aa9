from omegaconf import OmegaConf

from harness import free_ports


def test_optuna_across_batches_and_past_a_failed_trial(app):
    app.library("lib")
    app.write(
        """
        note(x=cfg.x, port=int(os.environ["MASTER_PORT"]), fork_server=lib.IMPORTED_BY)
        touch(f"{JOB}-{RANK}"); wait_for(f"{JOB}-0", f"{JOB}-1")
        if JOB == 1: os.kill(os.getpid(), signal.SIGKILL)
        return cfg.x - 100 * RANK
        """,
        top="import lib",
        config="x: 0",
    )
    base = free_ports(5)
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=5", "x=interval(0,1)"]
    output = app.run(*search, nproc_per_node=2, master_port=base, on_failure="ignore", failure_value=9)
    draws = app.facts("x")
    assert draws[::2] == draws[1::2]
    assert len(set(draws)) == 5
    assert app.facts("port")[::2] == list(range(base, base + 5))
    assert len(set(app.facts("fork_server"))) == 1
    assert OmegaConf.load(app.sweep_dir / "optimization_results.yaml").best_value == min(set(draws) - {draws[2]})
    assert output.count("5 jobs: 4 done, 1 failed") == 1


def test_the_exit_code_follows_a_sweeper_that_tolerates_failures(app):
    app.write("assert JOB != 1; return cfg.x", config="x: 0")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "x=interval(0,1)"]
    assert "6 jobs: 5 done, 1 failed" in app.run(*search, "hydra.sweeper.max_failure_rate=0.5")
    app.sweep_dir = app.folder / "second"
    assert "2 jobs: 1 done, 1 failed" in app.run(*search, code=1)  # it gives up after its first batch
    assert "would tune seed" in app.run(*search, "+seed=0,1", mean_over="seed", code=1)
