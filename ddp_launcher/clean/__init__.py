"""What `hydra-ddp clean` may delete: of which jobs, and which of their files. Nothing here deletes anything."""
