"""One module for each command or group of commands, with a `register(app)` function."""
