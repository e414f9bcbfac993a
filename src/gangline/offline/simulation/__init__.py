"""Replays timed jobs through the real engine on a virtual clock."""
