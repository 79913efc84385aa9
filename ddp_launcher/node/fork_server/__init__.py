"""The process that imports libraries once, and then forks a supervisor for each attempt."""
