"""Cards that pods share: who holds what, what fits, and which choice fragments least."""
