"""Searches that are too dear for one turn. They go on in slices, on a copy of the ledger."""
