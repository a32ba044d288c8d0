"""Writes the files of neurex, intricate and tensorloop, and computes their outputs in plain NumPy.

It follows the formats' description with loops over single elements, and shares nothing with the
importers.
"""

import bz2
import json
import math
import struct
import zlib

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softmax": softmax,
    "tanh": np.tanh,
}


def drawn(random, *shape):
    return random.uniform(-0.7, 0.7, shape).astype(np.float32)


class Neurex:
    """Each method adds a layer. `outputs` runs them on flat rows."""

    EARLIER_NAMES = {  # noqa: RUF012
        "Connected Layer": "connected_layer",
        "Convolutional Layer": "convolutionalLayer",
        "Max Pooling": "maxPooling",
        "Embedding Layer": "EmbeddingLayer",
        "Recurrent Cell": "recurrent_cell",
        "Trans Convolution": "transConvLayer",
        "Reshape": "Reshape",
    }

    def __init__(self, *shape, seed=0):
        self.input_shape = self.shape = shape
        self.random = np.random.default_rng(seed)
        self.layers, self.weights, self.biases, self._steps = [], [], [], []

    def _add(self, name, step, shape, activation=None, **fields):
        filler = {"layer_size": 0, "padding": "", "filters": 0, "strides": 0, "kernel_size": [0, 0]}
        shapes = {"inputShape": self.shape[:3], "outputShape": shape}
        named = {"layer_name": name, "activation_function_name": activation}
        self.layers.append(named | filler | shapes | fields)
        self._steps.append(step)
        self.shape = shape
        return self

    def _parameters(self, shape, biases):
        self.weights.append(drawn(self.random, *shape))
        self.biases.append(drawn(self.random, biases))
        return self.weights[-1], self.biases[-1]

    def dense(self, size, activation):
        weight, bias = self._parameters((math.prod(self.shape), size), size)

        def step(x):
            return ACTIVATIONS[activation](x @ weight + bias)

        return self._add("Connected Layer", step, (1, 1, size), activation, layer_size=size)

    def _windows(self, size, stride, padding):
        if padding == "same":
            return [math.ceil(n / stride) for n in self.shape[:2]]
        return [(n - k) // stride + 1 for n, k in zip(self.shape, size, strict=False)]

    def convolution(self, filters, size, stride, padding, activation, transposed=False):
        shape = self.shape[:3]
        kernel, bias = self._parameters((filters, *size, shape[2]), filters)
        if transposed:
            full = [(n - 1) * stride + k for n, k in zip(shape, size, strict=False)]
            extent = [n * stride for n in shape[:2]] if padding == "same" else full
        else:
            extent = self._windows(size, stride, padding)
        # Each position of the coarse side meets a window of the fine side.
        coarse, fine = (shape[:2], extent) if transposed else (extent, shape[:2])
        before = [max(0, (coarse[a] - 1) * stride + size[a] - fine[a]) // 2 for a in (0, 1)]

        def step(flat):
            image, result = flat.reshape(shape), np.zeros((*extent, filters)) + bias
            for y, x, i, j in np.ndindex(*coarse, *size):
                row, column = y * stride + i - before[0], x * stride + j - before[1]
                if 0 <= row < fine[0] and 0 <= column < fine[1]:
                    if transposed:
                        result[row, column] += kernel[:, i, j] @ image[y, x]
                    else:
                        result[y, x] += kernel[:, i, j] @ image[row, column]
            return ACTIVATIONS[activation](result.reshape(-1))

        name = "Trans Convolution" if transposed else "Convolutional Layer"
        fields = {"filters": filters, "kernel_size": size, "strides": stride, "padding": padding}
        return self._add(name, step, (*extent, filters), activation, **fields)

    def pool(self, size, stride, padding):
        shape, extent = self.shape[:3], self._windows(size, stride, padding)

        def step(flat):
            image = flat[: math.prod(shape)].reshape(shape)
            corners = [(y * stride, x * stride) for y, x in np.ndindex(*extent)]
            return np.ravel(
                [image[y : y + size[0], x : x + size[1]].max((0, 1)) for y, x in corners]
            )

        fields = {"poolSize": size, "strides": stride, "padding": padding}
        return self._add("Max Pooling", step, (*extent, shape[2]), **fields)

    def embedding(self, rows, width):
        table, _ = self._parameters((rows, width), width)
        length = math.prod(self.shape)
        fields = {"vocabSize": rows, "embeddingDim": width, "maxSequenceLength": length}

        def step(ids):
            return table[ids.astype(int)].reshape(-1)

        return self._add("Embedding Layer", step, (1, 1, width, length), **fields)

    def recurrent(self, units, activation, return_sequence):
        features = self.shape[2]
        steps = math.prod(self.shape) // features if return_sequence else 1
        weight, bias = self._parameters((features + units, units), units)

        def step(flat):
            states = [np.zeros(units)]
            for t in range(steps):
                joined = np.concatenate([flat[t * features : (t + 1) * features], states[-1]])
                states.append(ACTIVATIONS[activation](joined @ weight + bias))
            return np.concatenate(states[1:])

        fields = {"weightShape": [features, units, units, units], "maxSequenceLength": steps}
        shape = (1, 1, steps * units)
        return self._add(
            "Recurrent Cell", step, shape, activation, return_sequence=return_sequence, **fields
        )

    def reshape(self, *shape):
        return self._add("Reshape", lambda x: x, shape, targetShape=shape)

    def outputs(self, rows):
        for step in self._steps:
            rows = [step(np.asarray(row, np.float64)) for row in rows]
        return np.array(rows)

    def file(self, version=4, **changes):
        layers = [{**layer} for layer in self.layers]
        for layer in layers if version < 4 else []:
            layer["layer_name"] = self.EARLIER_NAMES[layer["layer_name"]]
            if version == 2:
                del layer["inputShape"], layer["outputShape"]
        fields = {"input_size": math.prod(self.input_shape)}
        if version == 1:
            fields["number_of_neurons"] = [layer["layer_size"] for layer in layers]
            fields["activation_functions"] = [layer["activation_function_name"] for layer in layers]
        else:
            fields |= {"input_shape": self.input_shape, "layers": layers}
        mark = b"NRX%d%c" % (version, version)
        if version < 4:
            fields["weights"] = [(x.ravel() if version == 3 else x).tolist() for x in self.weights]
            fields["biases"] = [x.tolist() for x in self.biases]
            return mark + zlib.compress(json.dumps(fields | changes).encode())
        fields["weightLengths"] = [x.size for x in self.weights]
        fields["biasLengths"] = [x.size for x in self.biases]
        description = zlib.compress(json.dumps(fields | changes).encode())
        tensors = zlib.compress(b"".join(x.tobytes() for x in self.weights + self.biases))
        return mark + struct.pack("<I", len(description)) + description + tensors


def u64(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def string(text):
    return u64(len(text)) + text.encode()


def listed(items):
    return u64(len(items)) + b"".join(items)


def struct_schema(name, **fields):
    return b"\1" + string(name) + listed([string(key) + node for key, node in fields.items()])


def enum_schema(name, **variants):
    numbered = enumerate(variants.items())
    return (
        b"\2"
        + string(name)
        + listed(
            [string(key) + bytes([n]) + listed([string("0") + node]) for n, (key, node) in numbered]
        )
    )


SIZE, TEXT, FLOAT, LIST = b"\3\x08", b"\3\x09", b"\3\x0a", b"\4"
SAVEFILE = b"savefile\0" + bytes(6)


class Intricate:
    """Release 0.7, or with `old` 0.6: no Conv2D, so other numbers, and no initialisers."""

    def __init__(self, width, old=False):
        self.width, self.old, self.random = width, old, np.random.default_rng(0)
        self.names = ["Dense", *([] if old else ["Conv2D"]), "TanH", "SoftMax", "ReLU", "Sigmoid"]
        self.layers, self._steps = [], []

    def _add(self, name, sizes, step, weight=None, bias=None):
        data = bytes([self.names.index(name)]) + u64(*sizes)
        if weight is not None:
            data += listed([u64(len(row)) + row.tobytes() for row in weight])
            data += u64(len(bias)) + bias.tobytes()
            normal, constant = b"\3" + bytes(8), b"\0" + bytes(4)
            initialisers = [string("biases") + constant, string("weights") + normal]
            data += b"" if self.old else listed(initialisers)
        self.layers.append(data)
        self._steps.append(step)
        return self

    def dense(self, outputs):
        weight, bias = drawn(self.random, self.width, outputs), drawn(self.random, outputs)
        self.width = outputs
        return self._add("Dense", weight.shape, lambda x: x @ weight + bias, weight, bias)

    def convolution(self, width, height, columns, rows):
        weight, bias = drawn(self.random, rows, columns), drawn(self.random, 1)
        corners = list(np.ndindex(height - rows + 1, width - columns + 1))
        self.width = len(corners)

        def step(flat):
            image = flat.reshape(height, width)
            return bias + [
                (image[y : y + rows, x : x + columns] * weight).sum() for y, x in corners
            ]

        return self._add("Conv2D", (width, height, columns, rows), step, weight, bias)

    def activation(self, name):
        return self._add(name, [self.width], ACTIVATIONS[name.lower()])

    outputs = Neurex.outputs

    def schema(self):
        pair = struct_schema("2-Tuple", **{"0": SIZE, "1": SIZE})
        two_floats = b"\x08" + u64(2) + FLOAT
        kinds = enum_schema("Initializer", A=FLOAT, B=two_floats, C=b"\7\6", D=two_floats)
        parameters = {"weights": LIST + LIST + FLOAT, "biases": LIST + FLOAT}
        if not self.old:
            parameters["initializers"] = LIST + struct_schema("Pair", key=TEXT, value=kinds)
        fields = {
            "Dense": {"inputs_amount": SIZE, "outputs_amount": SIZE, **parameters},
            "Conv2D": {"inputs_size": pair, "filter_size": pair, **parameters},
        }
        variants = {
            name: struct_schema(name, **fields.get(name, {"inputs_amount": SIZE}))
            for name in self.names
        }
        return struct_schema("Model", layers=LIST + enum_schema("ModelLayer", **variants))

    def file(self, with_schema=True, compressed=False):
        body = (self.schema() if with_schema else b"") + listed(self.layers)
        return SAVEFILE + (b"\1" + bz2.compress(body) if compressed else b"\0" + body)


class Tensorloop:
    def __init__(self, version, blocks=2, vocab_size=11, width=4, context=6):
        random = np.random.default_rng(0)
        self.version = version
        self.tokens, self.head = drawn(random, vocab_size, width), drawn(random, vocab_size, width)
        self.head_bias = drawn(random, vocab_size)
        self.positions = drawn(random, context, width) if context else None
        shapes = [(width, width)] * 3 + [(4 * width, width), (width, 4 * width)]
        self.blocks = [
            [(drawn(random, *shape), drawn(random, shape[0])) for shape in shapes]
            for _ in range(blocks)
        ]
        self.gains = np.ones((blocks, 2, width), np.float32)
        if version == "2.1.78":
            self.gains += drawn(random, *self.gains.shape)

    def write(self, folder, tables=None, blocks=None):
        """`tables` names the files of tokens, head, head bias and positions."""
        if self.version < "2":
            tables = tables or ["vectors", "Weights", "Bias", "positions"]
            names = [(x, f"{x}Bias") for x in ("query", "key", "value")]
            names += [("ffnWeights", "ffnBias"), ("ffnWeights1", "ffnBias1")]
        else:
            tables = tables or ["vec", "weights", "bias", "posVec"]
            names = [(f"SELF-W-{n}", f"SELF-B-{n}") for n in (1, 2, 3)]
            names += [(f"FFN_weights{n}", f"FFN_bias{n}") for n in (1, 2)]
        arrays = [self.tokens, self.head, self.head_bias, self.positions]
        files = {name: x for name, x in zip(tables, arrays, strict=False) if x is not None}
        for number, block in enumerate(self.blocks):
            place = blocks[number] if blocks else f"block-{number}"
            for pair, arrays in zip(names, block, strict=True):
                files |= {f"{place}/{name}": x for name, x in zip(pair, arrays, strict=True)}
            if self.version == "2.1.78":
                files |= {f"{place}/LAYERNORM-{n + 1}": self.gains[number, n] for n in (0, 1)}
        for name, array in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            array.tofile(folder / f"{name}.bin")
        return folder

    def _normed(self, x, gain):
        if self.version == "1.4":
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        if self.version in ("2.1.69", "2.1.78"):
            return gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x

    def logits(self, ids):
        x = self.tokens[ids].astype(np.float64)
        time, width = x.shape[-2:]
        x += 0 if self.positions is None else self.positions[:time]
        kept = self.version != "1.5"  # the residual
        for (*attention, up, down), gains in zip(self.blocks, self.gains, strict=True):
            query, key, value = (self._normed(x, gains[0]) @ w.T + b for w, b in attention)
            scores = np.where(np.tri(time), query @ key.mT / math.sqrt(width), -1e9)
            x = kept * x + softmax(scores) @ value
            h = self._normed(x, gains[1]) @ up[0].T + up[1]
            gelu = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
            x = kept * x + (gelu if self.version < "2" else np.maximum(h, 0)) @ down[0].T + down[1]
        return x @ self.head.T + self.head_bias
