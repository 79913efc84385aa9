"""Under hydra/launcher=ddp."""

import hydra
import job


@hydra.main(version_base="1.3")
def main(cfg):
    job.run(cfg.index)


if __name__ == "__main__":
    main()
