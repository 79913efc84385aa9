"""`hydra/sweeper=ddp_optuna`: Optuna's ask and tell, and a final round.

Only `goal`, `overrides` and `results_file` may be imported where Optuna is not installed.
"""

import logging

logging.getLogger("alembic").setLevel(logging.WARNING)  # Optuna 2 imports it, and it then logs a line for each plugin
