"""Training tasks: dataset checks, training runs and evaluations."""
