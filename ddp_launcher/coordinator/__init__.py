"""The loop that decides which job runs where and when, and what a failure means."""
