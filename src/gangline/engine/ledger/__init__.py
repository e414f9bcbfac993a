"""The cluster's objects and the room that each pod has booked."""
