"""From overrides to a checked job: its config, its identity, and how that differs from an earlier job's."""
