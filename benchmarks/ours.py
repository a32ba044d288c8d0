"""gradloom's side."""

import functools
import time

import numpy as np

import gradloom as gl
from benchmarks.neighbours import find_workload
from benchmarks.real_workloads import MAX_GRADIENT_NORM, RealModel
from benchmarks.workloads import (
    BETAS,
    LEARNING_RATE,
    WEIGHT_DECAY,
    LanguageModel,
    RecurrentNetwork,
    ResidualNetwork,
)
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F


def _imported(workload):
    from benchmarks import real_models

    example = real_models.as_torch(workload.data(2))
    return gl.import_torch(real_models.WithLoss(workload), example)


def make_model(workload):
    if isinstance(workload, RealModel):
        return _imported(workload)
    if isinstance(workload, LanguageModel):
        return gl.models.GPT(
            workload.vocab_size, workload.context, workload.layers, workload.heads, workload.width
        )
    if isinstance(workload, ResidualNetwork):
        return gl.models.ResNet18(workload.classes, small_images=True)
    if isinstance(workload, RecurrentNetwork):
        lstm = nn.LSTM(workload.width, workload.width, workload.layers)
        return nn.Sequential(lstm, nn.LastStep(), nn.Linear(workload.width, workload.classes))
    layers = []
    for inputs, outputs in workload.convolutions:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    if layers:
        layers.append(nn.Flatten())
    for inputs, outputs in workload.linears:
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def make_optimizer(model):
    return optim.AdamW(model.parameters(), LEARNING_RATE, BETAS, weight_decay=WEIGHT_DECAY)


def make_step(workload_name, batch=None, precision="f32"):
    """A compiled `step()` on the device in use. It returns the loss without waiting for it."""
    workload = find_workload(workload_name)
    if batch is None:
        batch = workload.cpu_batch if current_device().info.kind == "cpu" else workload.batch
    return Training(workload, batch, precision=precision).step


class Training:
    """A model, its optimizer and one batch. `worker` describes the methods."""

    def __init__(self, workload, batch, device=None, precision="f32"):
        if device is not None:
            gl.use_device(device)
        gl.seed(0)
        self._workload, self._batch, self._precision = workload, batch, precision
        self._model = model = make_model(workload)
        self._optimizer = optimizer = make_optimizer(model)
        if is_real := isinstance(workload, RealModel):
            optimizer.max_grad_norm = MAX_GRADIENT_NORM
        self._fresh_state = optimizer.state_dict()

        @gl.compile(precision=precision)
        def step(*batch):
            loss = model(*batch) if is_real else F.cross_entropy(model(batch[0]), batch[1])
            optimizer.minimize(loss)
            return loss

        self.step = functools.partial(step, *map(gl.tensor, workload.data(batch)))

    def wait(self, loss):
        return loss.item()

    def _named_parameters(self):
        if isinstance(self._workload, RealModel):
            return dict(self._model.named_parameters())
        return dict(zip(self._workload.parameter_shapes(), self._model.parameters(), strict=True))

    def restart(self, weights):
        for name, parameter in self._named_parameters().items():
            parameter.assign(weights[name])
        self._optimizer.load_state_dict(self._fresh_state)

    def first_moments(self):
        state = self._optimizer.state_dict()["state"]
        names = self._named_parameters()
        return {name: state[number]["exp_avg"].numpy() for number, name in enumerate(names)}

    def describe(self):
        device = current_device()
        info = device.info
        return {
            "hardware": ", ".join(filter(None, [info.description, info.driver])),
            "software": f"gradloom, NumPy {np.__version__}",
            "settings": "the whole step in gl.compile"
            + (f", in {device.precisions[0]}" if self._precision == "mixed" else ""),
            "is_emulated": info.kind == "software",
            "lacks_precision": self._precision not in ("mixed", *device.precisions),
            "peak_device_bytes": None if info.kind == "cpu" else device.pool.peak_bytes,
        }

    def fit_seconds(self, images, labels, epochs):
        """The time of a whole `gl.fit` of a new model."""
        model = make_model(self._workload)
        data = images.reshape(len(images), *self._workload.input_shape), labels
        options = {"loss": F.cross_entropy, "optimizer": make_optimizer(model), "progress": False}
        start = time.perf_counter()
        gl.fit(
            model, data, epochs=epochs, batch_size=self._batch, precision=self._precision, **options
        )
        return time.perf_counter() - start
