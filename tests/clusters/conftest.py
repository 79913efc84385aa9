"""Two real hosts, node1 and node2, in network namespaces.

CLUSTER_SCRIPTS names a folder with hosts.sh, slurm.sh, sge.sh and etcd.sh; CONTRIBUTING.md says what they do.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest


class Cluster:
    def __init__(self, scripts, state):
        self.scripts = scripts
        self.env = {"CLUSTER_DIR": state}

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
    if "CLUSTER_SCRIPTS" not in os.environ:
        pytest.exit("Set CLUSTER_SCRIPTS, as CONTRIBUTING.md describes.", returncode=2)
    cluster = Cluster(Path(os.environ["CLUSTER_SCRIPTS"]).resolve(), tempfile.mkdtemp(prefix="nodes", dir="/tmp"))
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


slurm, sge, etcd = map(service, ["slurm", "sge", "etcd"])


@pytest.fixture
def app(app, cluster):
    """With no key and no address: launchers get both from a shared home folder."""
    del app.env["DDP_LAUNCHER_KEY"]
    app.env.update(cluster.env, HOME=str(app.folder / "home"), PATH=f"{Path(sys.executable).parent}:{app.env['PATH']}")
    app.env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    (app.folder / "home").mkdir()
    return app
