"""Answers users' questions from the running scheduler's own state."""
