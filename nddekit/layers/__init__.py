"""Neural delay equations as PyTorch modules, and ways to train them on a time series."""

from .discovery import Learned, learn
from .fields import MLP, ConvField
from .flows import NeuralDDE, NeuralODE
from .windows import Windows

__all__ = ["MLP", "ConvField", "Learned", "NeuralDDE", "NeuralODE", "Windows", "learn"]
