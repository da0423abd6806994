"""Graphs: reading them, and the edits and walks that make views."""
