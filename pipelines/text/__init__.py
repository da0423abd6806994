"""Sentences: reading them, their tokens, and the edits that make views."""
