"""The ledger and every decision made on it."""
