"""Recording what a script logs through its framework or tracker, with no edit of the script."""
