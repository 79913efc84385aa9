"""`hydra/sweeper=ddp_optuna`: Optuna's ask and tell, one trial at a time. Its modules import Optuna."""
