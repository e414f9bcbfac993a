"""The code that some vendors need beside their rows in `vendors.py`."""
