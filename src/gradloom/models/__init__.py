"""Ready-made models."""

from gradloom.models.decoder import GPT, Decoder, Llama
from gradloom.models.small import CNN, MLP, Autoencoder, RNNClassifier
from gradloom.models.table_ensemble import TableEnsemble
from gradloom.models.vision import VGG16, ResNet18

__all__ = [
    "CNN",
    "GPT",
    "MLP",
    "VGG16",
    "Autoencoder",
    "Decoder",
    "Llama",
    "RNNClassifier",
    "ResNet18",
    "TableEnsemble",
]
