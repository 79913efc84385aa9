name: optuna
best_params:
  x: 2.195254015709299
best_value: 0.295754015709299
best_jobs:
- 3
- 4
among: the 2 finalists that ran to their end
interval:
- 0.28302816591962043
- 0.30847986549897755
