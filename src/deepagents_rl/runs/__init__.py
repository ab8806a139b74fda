"""The run folder and its events, which the report and the trackers both read."""
