"""The optional admission webhook."""
