import hydra
from observe import see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def train(cfg):
    see(train=cfg)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def evaluate(cfg):
    see(evaluate=cfg)


if __name__ == "__main__":
    train()
    see(between=True)
    evaluate()
    see(after=True)
