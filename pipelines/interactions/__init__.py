"""Pairs of a user and an item: reading them, and the views of their graph."""
