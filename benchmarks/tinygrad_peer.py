"""tinygrad's side, for mlp and cnn in f32: the whole step in TinyJit, with its kernel search.

The search takes minutes. To keep its results from run to run, name a file in tinygrad's own
variable CACHEDB.
"""

import os
from importlib import metadata

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit, nn

from benchmarks.workloads import BETAS, LEARNING_RATE, WEIGHT_DECAY


class Classifier:
    """Images are channels first, as tinygrad's convolutions take them."""

    def __init__(self, workload):
        self.convolutions = [nn.Conv2d(*pair, 3, padding=1) for pair in workload.convolutions]
        self.linears = [nn.Linear(*features) for features in workload.linears]

    def __call__(self, x):
        for convolution in self.convolutions:
            x = convolution(x).relu().max_pool2d()
        x = x.flatten(1)
        *hidden, last = self.linears
        for linear in hidden:
            x = linear(x).relu()
        return last(x)


def _overwrite(tensor, array):
    """In place, because the captured step holds the buffer."""
    tensor.assign(Tensor(np.ascontiguousarray(array).reshape(tensor.shape))).realize()


class Training:
    """A model, its optimizer and one batch. `worker` describes the methods."""

    def __init__(self, workload, batch, precision):
        if precision != "f32":
            raise ValueError(f"The tinygrad side computes in f32, not in {precision}.")
        self._workload, model = workload, Classifier(workload)
        self._parameters = nn.state.get_state_dict(model)
        self._optimizer = optimizer = nn.optim.AdamW(
            list(self._parameters.values()), LEARNING_RATE, *BETAS, weight_decay=WEIGHT_DECAY
        )
        inputs, targets = workload.data(batch)
        inputs = Tensor(np.ascontiguousarray(np.moveaxis(inputs, -1, 1))).realize()
        targets = Tensor(targets).realize()

        @TinyJit
        def step():
            with Context(TRAINING=1):
                optimizer.zero_grad()
                loss = model(inputs).sparse_categorical_crossentropy(targets).backward()
                return loss.realize(*optimizer.schedule_step())

        self.step = step

    def wait(self, loss):
        return loss.item()

    def _channels(self, name):
        """How many channels come last in a row of this parameter in gradloom's layout."""
        if name == "linears.0.weight" and self._workload.channels:
            return self._workload.channels[-1]
        shape = self._parameters[name].shape
        return shape[1] if len(shape) == 4 else 1

    def restart(self, weights):
        optimizer = self._optimizer
        for name, array in weights.items():
            rows = array.reshape(len(array), -1, self._channels(name))
            _overwrite(self._parameters[name], rows.swapaxes(1, 2))
        for moment in optimizer.m + optimizer.v:
            _overwrite(moment, np.zeros(moment.shape, np.float32))
        for power_of_beta in optimizer.b1_t, optimizer.b2_t:
            _overwrite(power_of_beta, np.ones(1, np.float32))

    def first_moments(self):
        moments = {}
        for name, moment in zip(self._parameters, self._optimizer.m, strict=True):
            rows = moment.numpy().reshape(moment.shape[0], self._channels(name), -1)
            moments[name] = rows.swapaxes(1, 2).copy()
        return moments

    def describe(self):
        settings = ["the whole step in TinyJit", f"JITBEAM={os.environ.get('JITBEAM', 0)}"]
        if "CACHEDB" in os.environ:
            settings.append("search results kept in CACHEDB")
        return {
            "hardware": f"{Device.DEFAULT}, by {type(Device.default.renderer).__name__}",
            "software": f"tinygrad {metadata.version('tinygrad')}",
            "settings": ", ".join(settings),
        }
