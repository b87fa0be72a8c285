"""The label formats that can be read."""
