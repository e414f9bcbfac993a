"""The ways to get a job room: take it, backfill, evict for it, reserve it."""
