"""`Result` and `Survey`, the statistics derived from their records, and their serialization."""
