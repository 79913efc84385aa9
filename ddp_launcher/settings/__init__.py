"""The launcher's settings and environment variables, and how each is checked."""
