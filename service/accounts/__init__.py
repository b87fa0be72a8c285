"""User accounts and their credentials."""
