"""Two real hosts, node1 and node2, in network namespaces. Each script in scripts/ starts with its usage."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


class Cluster:
    scripts = Path(__file__).resolve().parent / "scripts"

    def __init__(self, state):
        self.env = {"CLUSTER_DIR": state, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def call(self, script, *arguments):
        command = [self.scripts / f"{script}.sh", *arguments]
        return subprocess.run(command, env=os.environ | self.env, check=True, stdout=subprocess.PIPE, text=True).stdout

    def on(self, node):
        return [self.scripts / "hosts.sh", "exec", node]

    def using(self, service):
        return [self.scripts / f"{service}.sh", "exec"]

    def open_mpi(self, *options):
        mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-x", "TEST_MARK"]
        return [*self.on("node1"), *mpirun, "--mca", "plm_rsh_agent", self.scripts / "hosts.sh", *options]

    def mpich(self, *options):
        launcher = ["-launcher", "rsh", "-launcher-exec", self.scripts / "hosts.sh"]
        return [*self.on("node1"), "mpirun.mpich", *launcher, *options]


@pytest.fixture(scope="session")
def cluster():
    cluster = Cluster(tempfile.mkdtemp(prefix="nodes", dir="/tmp"))
    cluster.call("hosts", "up")
    yield cluster
    cluster.call("hosts", "down")


def service(name):
    @pytest.fixture(scope="module", name=name)
    def fixture(cluster):
        cluster.call(name, "up")
        yield cluster.using(name)
        cluster.call(name, "down")

    return fixture


slurm, sge, etcd, ray = map(service, ["slurm", "sge", "etcd", "ray"])


@pytest.fixture
def app(app, cluster):
    """With no key and no address: launchers get both from a shared home folder."""
    del app.env["DDP_LAUNCHER_KEY"]
    app.env.update(cluster.env, HOME=str(app.folder / "home"))
    app.env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    (app.folder / "home").mkdir()
    return app
