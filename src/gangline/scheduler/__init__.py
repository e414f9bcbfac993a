"""Events into the ledger, decisions into ordered writes."""
