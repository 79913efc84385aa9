"""Under Hydra's basic launcher, with torch._dynamo imported once and ranks forked by hand."""

import hydra
import job
import torch._dynamo
import torch.multiprocessing


@hydra.main(version_base="1.3")
def main(cfg):
    torch.multiprocessing.start_processes(job.run_rank, (cfg.index,), nprocs=2, start_method="fork")


if __name__ == "__main__":
    main()
