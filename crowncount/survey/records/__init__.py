"""The data of a survey: its trees, its plots and its review, without statistics or output formats."""
