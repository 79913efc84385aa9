"""Plain data: settings, messages between processes, variable names and the stored format."""
