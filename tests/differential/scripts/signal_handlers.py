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
    # Not SIGTERM or SIGUSR1: a job that ends soon after one of those counts as interrupted.
    for signum in (signal.SIGALRM, signal.SIGWINCH):
        os.kill(os.getpid(), signum)
    see(survived=True)


if __name__ == "__main__":
    look()
    for signum in (signal.SIGALRM, signal.SIGWINCH):
        signal.signal(signum, lambda signum, frame: see(handled=signum))
    main()
