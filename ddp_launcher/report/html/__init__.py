"""The page that `hydra-ddp report` writes."""
