"""Under submitit's local launcher, with two tasks for each job."""

import hydra
import job
import submitit


@hydra.main(version_base="1.3")
def main(cfg):
    job.run_rank(submitit.JobEnvironment().global_rank, cfg.index)


if __name__ == "__main__":
    main()
