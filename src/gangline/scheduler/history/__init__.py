"""Turns what the watches show into records of each job's life."""
