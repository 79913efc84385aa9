"""Keeping our warnings where the user's config has switched Hydra's logging off.

It is imported before the script's seeds are captured, so it must not import rich, which draws a random number.
"""

import logging

OUR_LOG = logging.getLogger("ddp_launcher")


def keep_warnings() -> None:
    """Many projects set `hydra/hydra_logging=disabled`. That should quiet a sweep, but not hide that a job stalls."""
    for name in list(logging.root.manager.loggerDict):  # `logging` has no call that undoes `disable_existing_loggers`
        if name.partition(".")[0] == OUR_LOG.name:
            logging.getLogger(name).disabled = False
    if OUR_LOG.level == logging.NOTSET and logging.root.level > logging.WARNING:
        OUR_LOG.setLevel(logging.WARNING)
    if not OUR_LOG.hasHandlers():
        OUR_LOG.addHandler(logging.StreamHandler())
