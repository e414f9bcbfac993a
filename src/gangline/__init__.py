"""Gangline: a Kubernetes scheduler for AI and HPC work."""


def version() -> str:
    from importlib import metadata  # it is slow to load, and few commands need it

    return metadata.version(__name__)
