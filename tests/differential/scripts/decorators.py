import functools

import hydra
from observe import see


def traced(name):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args):
            see(enter=name, args=args)
            try:
                result = function(*args)
                see(result=result)
                return result
            finally:
                see(leave=name)

        return wrapper

    return decorate


@traced("around Hydra")
@hydra.main(version_base="1.3", config_path=".", config_name="config")
@traced("around the task")
def main(cfg):
    see(lr=cfg.lr)
    return cfg.lr


if __name__ == "__main__":
    main()
