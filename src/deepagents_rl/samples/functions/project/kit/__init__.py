"""Small functions on many subjects."""
