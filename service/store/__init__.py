"""The service's persistent state: a database and file storage."""
