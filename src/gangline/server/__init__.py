"""The asyncio shell around the pure core."""
