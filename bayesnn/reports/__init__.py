"""What to measure for a run, its plots, and the HTML page."""
