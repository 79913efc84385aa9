"""transformers' Trainer, with a tiny model that is built from a config."""

import hydra
import torch
import toy
from hydra.core.hydra_config import HydraConfig
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    config = GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    tokens = (toy.inputs().sigmoid() * 16).long()
    arguments = TrainingArguments(
        output_dir=HydraConfig.get().runtime.output_dir,
        learning_rate=cfg.lr,
        num_train_epochs=1,
        use_cpu=not torch.cuda.is_available(),  # or on the CPU each rank trains alone
        report_to="none",
    )
    result = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]).train()
    toy.report(cfg.lr, model.parameters())
    return result.training_loss


if __name__ == "__main__":
    main()
