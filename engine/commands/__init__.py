"""One module a command. Each has `arguments(parser)` and `run(options)`, and imports torch only inside `run`."""
