"""JAX's side, on the CPU: plain functions and Optax, with the whole step in one jit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import BETAS, LEARNING_RATE, WEIGHT_DECAY, LanguageModel, shared_weights


def linear(parameters, name, x):
    return x @ parameters[f"{name}.weight"] + parameters[f"{name}.bias"]


def layer_norm(parameters, name, x):
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return scaled * parameters[f"{name}.weight"] + parameters[f"{name}.bias"]


def classify(workload, parameters, x):
    for number in range(len(workload.convolutions)):
        weight, bias = (parameters[f"convolutions.{number}.{part}"] for part in ("weight", "bias"))
        x = jax.lax.conv_general_dilated(
            x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        batch, height, width, channels = x.shape
        # On a CPU, pooling by a reshape has a faster gradient than reduce_window.
        windows = jax.nn.relu(x + bias).reshape(batch, height // 2, 2, width // 2, 2, channels)
        x = windows.max((2, 4))
    x = x.reshape(len(x), -1)
    last = len(workload.linears) - 1
    for number in range(last):
        x = jax.nn.relu(linear(parameters, f"linears.{number}", x))
    return linear(parameters, f"linears.{last}", x)


def predict_tokens(workload, parameters, tokens):
    embedding = parameters["token_embedding.weight"]
    x = embedding[tokens] + parameters["position_embedding.weight"]
    for number in range(workload.layers):
        block = f"blocks.{number}"
        normed = layer_norm(parameters, f"{block}.attention_norm", x)
        query, key, value = (  # each [batch, time, heads, width / heads]
            part.reshape(*tokens.shape, workload.heads, -1)
            for part in jnp.split(linear(parameters, f"{block}.attention.qkv", normed), 3, -1)
        )
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x = x + linear(parameters, f"{block}.attention.output", mixed.reshape(x.shape))
        normed = layer_norm(parameters, f"{block}.mlp_norm", x)
        hidden = jax.nn.gelu(linear(parameters, f"{block}.mlp.hidden", normed), approximate=True)
        x = x + linear(parameters, f"{block}.mlp.output", hidden)
    return layer_norm(parameters, "final_norm", x) @ embedding.T


def _output_axis(name):
    """Where JAX's usual layouts keep the axis that gradloom keeps first."""
    return 0 if "embedding" in name else -1


class Training:
    """A model, its optimizer and one batch. `worker` describes the methods."""

    def __init__(self, workload, batch, precision):
        if precision != "f32":
            raise ValueError(f"The JAX side computes in f32, not in {precision}.")
        jax.config.update("jax_platforms", "cpu")
        forward = predict_tokens if isinstance(workload, LanguageModel) else classify
        self._optimizer = optax.adamw(LEARNING_RATE, *BETAS, weight_decay=WEIGHT_DECAY)

        def loss_of(parameters, inputs, targets):
            logits = forward(workload, parameters, inputs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(parameters, state, inputs, targets):
            loss, gradients = jax.value_and_grad(loss_of)(parameters, inputs, targets)
            changes, state = self._optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, changes), state, loss

        self._update = update
        self._data = [jnp.asarray(array) for array in workload.data(batch)]
        self.restart(shared_weights(workload))

    def step(self):
        self._parameters, self._state, loss = self._update(
            self._parameters, self._state, *self._data
        )
        return loss

    def wait(self, loss):
        jax.block_until_ready(self._parameters)
        return float(loss)

    def restart(self, weights):
        self._parameters = {
            name: jnp.array(np.moveaxis(array, 0, _output_axis(name)))
            for name, array in weights.items()
        }
        self._state = jax.jit(self._optimizer.init)(self._parameters)

    def first_moments(self):
        return {
            name: np.moveaxis(np.array(moment), _output_axis(name), 0)
            for name, moment in self._state[0].mu.items()
        }

    def describe(self):
        return {
            "hardware": "its default threads",
            "software": f"JAX {jax.__version__}, Optax {optax.__version__}",
            "settings": "the whole step in jax.jit, buffers donated",
        }
