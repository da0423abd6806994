"""All that a run does besides stepping: one hook a file. `base.Hook` is the interface."""
