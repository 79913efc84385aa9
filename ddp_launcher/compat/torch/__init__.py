"""What we need from torch beyond its public API, and its store and process group."""
