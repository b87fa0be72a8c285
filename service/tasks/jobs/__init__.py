"""Survey jobs, which run in the background, and their stored results."""
