"""Dynamic Resource Allocation: pools of devices, the claims on them, and the search for a fit."""
