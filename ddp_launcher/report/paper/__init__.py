"""The table for a paper: methods by data sets, with each entry's mean and deviation over seeds."""
