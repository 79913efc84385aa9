"""What a run does with the jobs of earlier runs in its folder: which it keeps, continues or moves aside."""
