"""A read-only page that shows the ledger."""
