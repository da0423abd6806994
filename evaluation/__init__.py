"""Probes, metrics, embedding, export and the report."""
