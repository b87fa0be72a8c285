"""The processes of a running service, and how they talk to each other."""
