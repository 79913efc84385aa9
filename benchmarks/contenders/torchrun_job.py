"""One job under torchrun."""

import sys

import job

if __name__ == "__main__":
    job.run(int(sys.argv[1]))
