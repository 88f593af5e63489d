"""Neural delay equations as PyTorch modules, and ways to train them on a time series."""

from nddekit.layers.fields import MLP, ConvField
from nddekit.layers.flows import NeuralDDE, NeuralODE
from nddekit.layers.learning import Learned, learn
from nddekit.layers.windows import Windows

__all__ = ["MLP", "ConvField", "Learned", "NeuralDDE", "NeuralODE", "Windows", "learn"]
