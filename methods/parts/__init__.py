"""Pieces that a few methods share."""
