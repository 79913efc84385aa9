import socket

from ddp_launcher.node.ports import Port
from harness import App, free_ports, most_at_once

NOTE_PORT = "note(port=int(os.environ['MASTER_PORT']))"


def test_port_is_base_plus_job_number_across_batches(app):
    base = free_ports(4)
    app.write(NOTE_PORT).run("+x=range(4)", "hydra.sweeper.max_batch_size=2", master_port=base, n_jobs=2)
    assert app.facts("port") == list(range(base, base + 4))


def test_a_busy_port_is_skipped(app):
    base = free_ports(2)
    with socket.create_server(("127.0.0.2", base)):
        app.write(NOTE_PORT).run(master_port=base)
    assert app.facts("port") == [base + 1]


def test_two_sweeps_with_one_base_never_meet(app, tmp_path_factory):
    other = App(tmp_path_factory.mktemp("other"))
    base = free_ports(8)
    task = f"""
        {NOTE_PORT}
        wait_for("go")
        dist.init_process_group("gloo")
        total = torch.tensor(cfg.x)
        dist.all_reduce(total)
        return total.item()
    """
    runs = [
        each.write(task, torch=True).start(values, master_port=base, nproc_per_node=2, n_jobs=2)
        for each, values in ((app, "+x=1,2"), (other, "+x=10,20"))
    ]
    ports = [note["port"] for each in (app, other) for note in each.wait_for_notes(4)]
    for each in (app, other):
        each.touch("go")
    for run in runs:
        run.wait()
    assert len(set(ports)) == 4
    assert (app.values(), other.values()) == ([2, 4], [20, 40])


def test_jobs_that_name_one_port_take_turns(app):
    port = free_ports(1)
    app.write("note(begin=os.environ['MASTER_PORT']); time.sleep(0.1); note(end=True)")
    output = app.run("+x=range(3)", f"+hydra.job.env_set.MASTER_PORT={port}", n_jobs=3)
    assert app.facts("begin") == [str(port)] * 3
    assert most_at_once(app) == 1
    assert output.count("take turns") == 1


def test_a_named_port_waits_for_another_sweep(app):
    held = Port(free_ports(1), loopback=True)
    run = app.write(NOTE_PORT).start(f"+hydra.job.env_set.MASTER_PORT={held.number}")
    run.wait_for_output("waits for its turn")
    held.release()
    run.wait()
    assert app.facts("port") == [held.number]


def test_a_named_port_with_a_foreign_server_fails_the_job(app):
    with socket.create_server(("127.0.0.1", port := free_ports(1))):
        output = app.write(NOTE_PORT).run(f"+hydra.job.env_set.MASTER_PORT={port}", code=1)
    assert f"MASTER_PORT={port} cannot be used: Address already in use" in output
