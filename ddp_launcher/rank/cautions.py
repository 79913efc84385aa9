"""Advice on what a rank has found. The sweep shows each text once, so none names its job."""

CURE = "Move that into the task or to the top level, or use `hydra-ddp run` or hydra.launcher.run_in_ranks=script."
TRAINED_ALONE = (
    "A job's ranks formed a process group and did not train in it, so each trained a model of its own. The usual "
    "causes: a model that is not wrapped in DistributedDataParallel; Accelerator() on the CPU without cpu=True; "
    "transformers' Trainer without use_cpu=True."
)
