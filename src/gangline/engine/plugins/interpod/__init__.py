"""Pod affinity, anti-affinity and topology spread."""
