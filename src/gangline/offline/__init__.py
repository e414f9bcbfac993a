"""The scheduler on files, with no cluster."""
