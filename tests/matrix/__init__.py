"""The Pythons and torches that users have. `make test-matrix` builds each environment and runs tests in it."""
