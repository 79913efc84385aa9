"""Launchers that mpirun, srun or a user started on each node: how they find each other and talk."""
