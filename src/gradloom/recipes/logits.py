"""Imported classifiers end in a softmax, whereas our losses and scores take logits."""

from gradloom import nn
from gradloom.nn.containers import last_layer


def before_softmax(model: nn.Module) -> nn.Module:
    """The same layers, under the same names, but without a last softmax."""
    if not (isinstance(model, nn.Sequential) and isinstance(last_layer(model), nn.Softmax)):
        return model
    if isinstance(model[-1], nn.Softmax):
        shorter = model[:-1]
    else:
        shorter = model[:]
        shorter[-1] = before_softmax(model[-1])
    shorter.preprocessing = model.preprocessing
    return shorter
