"""Turns files into the cluster that applying them would give."""
