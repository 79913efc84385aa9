"""Where nodes come from, and how commands and events travel between them and the coordinator."""
