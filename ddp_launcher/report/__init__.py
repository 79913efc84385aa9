"""What the user sees: the console, the live view and the table."""
