"""A short-lived process that prints the cards' UUIDs in CUDA's order. The launcher must not initialise CUDA itself."""

import torch


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.init()  # until then, device_count() asks NVML
        for number in range(torch.cuda.device_count()):
            print(f"GPU-{torch.cuda.get_device_properties(number).uuid}")
