_target_: torch.nn.Sequential
_args_:
  - { _target_: torch.nn.Linear, in_features: 64, out_features: 64 }
  - { _target_: torch.nn.ReLU }
  - { _target_: torch.nn.Linear, in_features: 64, out_features: 10 }
