_target_: lightning.Trainer
default_root_dir: ${paths.output_dir}
max_epochs: 3
accelerator: cpu
devices: 1
enable_progress_bar: false
enable_model_summary: false
