name: optuna
best_params:
  x: 0.00011437481734488664
best_value: -1.9998856251826551
