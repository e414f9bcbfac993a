"""Runs the job controllers on the scheduler's watches."""
