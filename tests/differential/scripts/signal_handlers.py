import os
import signal

import hydra
from observe import see

NAMES = ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGPIPE", "SIGCHLD", "SIGALRM"]


def look():
    see(handlers={name: signal.getsignal(getattr(signal, name)) for name in NAMES})
    see(blocked=sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])))


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        os.kill(os.getpid(), signum)
    see(survived=True)


if __name__ == "__main__":
    look()
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, lambda signum, frame: see(handled=signum))
    main()
