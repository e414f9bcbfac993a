"""Turns owners and their pods into groups, which live only in memory."""
