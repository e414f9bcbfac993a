"""Finds nodes for a job's pods, using the plugins."""
