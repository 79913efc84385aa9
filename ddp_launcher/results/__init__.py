"""The records of a sweep as rows: their columns, each objective, and the winner."""
