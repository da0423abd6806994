"""Encoders: a network with its preprocessing, loaded from a run, a file or a hub, and saved."""
