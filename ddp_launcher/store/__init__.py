"""The job store: what a sweep keeps on disk."""
