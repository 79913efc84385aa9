import os
import sys

import hydra
from observe import see

see(at_start=sys.path)
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "vendor"))


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    import vendored

    see(path=sys.path, file=vendored.__file__, rank=vendored.LOCAL_RANK)


if __name__ == "__main__":
    sys.path.append("plugins")
    main()
