"""The parent process of one attempt's ranks on one node."""
