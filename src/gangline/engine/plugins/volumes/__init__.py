"""Where pods can have their volumes, and which volume each waiting claim gets."""
