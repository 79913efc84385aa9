"""What a running sweep does on a signal, or on a request from `cancel`, `resize` or `stacks`."""
