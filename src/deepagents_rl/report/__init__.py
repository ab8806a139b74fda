"""The HTML report of what a run did. `page.py` puts it together from the other modules' parts."""
