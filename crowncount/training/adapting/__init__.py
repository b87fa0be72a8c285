"""Fine-tunes a model on the checked patches of a survey."""

from crowncount.training.adapting.adaptation import Adaptation, adapt

__all__ = ["Adaptation", "adapt"]
