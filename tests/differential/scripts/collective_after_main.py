import hydra
import torch.distributed as dist
from observe import RANK, see

scores = []


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    dist.init_process_group("gloo")
    scores.append(cfg.lr * (RANK + 1))


if __name__ == "__main__":
    main()
    gathered = [None, None]
    dist.all_gather_object(gathered, scores)
    see(gathered=gathered)
    dist.destroy_process_group()
