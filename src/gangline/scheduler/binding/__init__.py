"""The writes that take a booked pod to its node."""
