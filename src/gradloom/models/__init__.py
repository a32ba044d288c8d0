"""Ready-made models."""

from gradloom.models.gpt import GPT
from gradloom.models.llama import Llama
from gradloom.models.small import CNN, MLP, Autoencoder, RNNClassifier
from gradloom.models.vision import VGG16, ResNet18

__all__ = ["CNN", "GPT", "MLP", "VGG16", "Autoencoder", "Llama", "RNNClassifier", "ResNet18"]
