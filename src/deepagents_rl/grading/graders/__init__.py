"""Turning many patches into verdicts, on this machine or through the home grader."""
