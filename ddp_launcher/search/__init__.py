"""`hydra/sweeper=ddp_optuna`: Optuna's ask and tell, one trial at a time. Its modules import Optuna."""

import logging

logging.getLogger("alembic").setLevel(logging.WARNING)  # Optuna 2 imports it, and it then logs a line for each plugin
