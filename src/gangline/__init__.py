"""Gangline: a Kubernetes scheduler for AI and HPC work."""
