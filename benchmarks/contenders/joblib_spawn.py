"""Under Hydra's joblib launcher: each job spawns its ranks."""

import hydra
import job
import torch.multiprocessing


@hydra.main(version_base="1.3")
def main(cfg):
    # Or the ranks inherit joblib's own start method, which they do not know.
    torch.multiprocessing.set_start_method("spawn", force=True)
    torch.multiprocessing.spawn(job.run_rank, (cfg.index,), nprocs=2)


if __name__ == "__main__":
    main()
