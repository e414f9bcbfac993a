"""Prometheus metrics: our own, and those of the systems that Gangline replaces."""
