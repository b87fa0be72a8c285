"""Background tasks: their queue, their records in the database, and the code of each kind."""
