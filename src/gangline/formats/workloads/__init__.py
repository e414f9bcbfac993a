"""The kinds of object that own pods, and the gangs that follow from them."""
