_target_: torch.nn.Linear
in_features: 64
out_features: 10
