"""Source code as the environments compare and edit it."""
