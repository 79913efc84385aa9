import argparse
import sys

import hydra
from observe import see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(config=cfg, options=vars(options), argv=sys.argv)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--nnodes", type=int)  # after the script's name, it is the script's
    parser.add_argument("--seed", required=True)
    options, rest = parser.parse_known_args()
    sys.argv[1:] = [*rest, f"seed={options.seed}"]
    main()
