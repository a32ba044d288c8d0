"""gl.from_torch gives PyTorch's outputs, or refuses and changes nothing."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, integers, normal, torch

import gradloom as gl
from gradloom import nn
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.nn import functional as F

TN, TF = torch.nn, torch.nn.functional


def layer(library, name, *arguments):
    if name == "Reshape" and library is TN:  # the arguments are ours, with the channels last
        return TN.Unflatten(1, (arguments[-1], *arguments[:-1]))
    is_batch_first = name in ("LSTM", "TransformerEncoderLayer")
    return getattr(library, name)(*arguments, **{"batch_first": True} if is_batch_first else {})


def chain(*layers):
    """The same Sequential in both libraries."""
    layers = [(x,) if isinstance(x, str) else x for x in layers]
    return [lib.Sequential(*(layer(lib, *spec) for spec in layers)) for lib in (nn, TN)]


def twins(ours, theirs, **parts):
    """Two models with these forward methods. A part is a layer, or two shapes of a parameter."""
    models = []
    for side, (library, forward) in enumerate([(nn, ours), (TN, theirs)]):
        model = type("Net", (library.Module,), {"forward": forward})()
        for name, spec in parts.items():
            is_layer = isinstance(spec[0], str)
            part = layer(library, *spec) if is_layer else library.Parameter(torch.ones(spec[side]))
            setattr(model, name, part)
        models.append(model)
    return models


def prepared(theirs, inputs):
    """Random weights and statistics, and the output that they give."""
    with torch.no_grad():
        for name, value in theirs.state_dict().items():
            if value.is_floating_point():
                value.uniform_(*(0.5, 2) if name.endswith("running_var") else (-0.5, 0.5))
        tensors = [torch.from_numpy(x) for x in inputs]
        given = [x.movedim(-1, 1).contiguous() if x.ndim == 4 else x for x in tensors]
        return theirs.state_dict(), theirs.eval()(*given)


def assert_same_output(ours, inputs, expected):
    output = ours.eval()(*inputs)
    assert_matches(output, expected.movedim(1, -1) if expected.ndim == 4 else expected)


def flat(x):
    return x.reshape(len(x), -1)


def doubled(x):
    batch, height, width, channels = x.shape
    stretched = gl.broadcast_to(x[:, :, None, :, None], (batch, height, 2, width, 2, channels))
    return stretched.reshape(batch, 2 * height, 2 * width, channels)


PICTURES = normal(2, 5, 5, 3)
CODES, IDS = normal(2, 4), integers(9, 2, 6)
CONV = ("Conv2d", 3, 3, 3)  # every axis of its weight has length 3, and so has its output's
HEAD = ("Linear", 27, 4)


def case(models, *inputs):
    return models, inputs or (PICTURES,)


CONVERTED = {
    "a square kernel": lambda: case(chain(CONV)),
    "layers between": lambda: case(
        chain(
            *(CONV, ("BatchNorm2d", 3), "Flatten", "Dropout", ("BatchNorm1d", 27), "SiLU"),
            *(("LayerNorm", 27), ("Softmax", -1), ("Linear", 27, 27), "ReLU", HEAD),
        )
    ),
    "groups and resizing": lambda: case(
        chain(
            *(("Conv2d", 3, 4, 3), ("GroupNorm", 2, 4), "ELU", ("Upsample", 4, None, "bilinear")),
            *(("Upsample", None, 2), ("GroupNorm", 2, 4, 0.1, False), "Flatten"),
            *(("Linear", 256, 4), ("GroupNorm", 2, 4)),
        )
    ),
    "one output": lambda: case(chain(CONV, "Flatten", ("Linear", 27, 1))),
    "one channel": lambda: case(
        chain(("Conv2d", 3, 1, 3), "Flatten", ("Softmax", -1), ("Linear", 9, 2))
    ),
    "pictures into an MLP": lambda: case(chain("Flatten", ("Linear", 75, 2))),
    "uneven pooling": lambda: case(
        chain(
            ("Conv2d", 3, 6, 1, 1, 0, 1, 3), ("AdaptiveAvgPool2d", 3), "Flatten", ("Linear", 54, 2)
        )
    ),
    "global pooling": lambda: case(
        chain(CONV, ("AdaptiveMaxPool2d", 1), "Flatten", ("Linear", 3, 2))
    ),
    "a decoder": lambda: case(
        chain(
            *(("Linear", 4, 36), ("BatchNorm1d", 36), "ReLU", ("Reshape", 3, 3, 4), "Tanh"),
            *(("ConvTranspose2d", 4, 4, 4), ("ConvTranspose2d", 4, 6, (2, 3), 2, 0, 0, 2)),
        ),
        CODES,
    ),
    "a decoder without convolutions": lambda: case(
        chain(("Linear", 4, 75), "Sigmoid", ("Reshape", 5, 5, 3)), CODES
    ),
    "a vector normalised as an image": lambda: case(
        chain(("Linear", 4, 27), ("Reshape", 3, 3, 3), ("BatchNorm2d", 3), "Flatten", HEAD), CODES
    ),
    "flattened and back": lambda: case(
        chain(
            CONV, "Flatten", ("Linear", 27, 27), ("Reshape", 3, 3, 3), ("ConvTranspose2d", 3, 3, 3)
        )
    ),
    "a flattened sequence": lambda: case(
        chain(("Embedding", 9, 4), "Flatten", ("Linear", 24, 2)), IDS
    ),
    "a reshape of one's own": lambda: case(
        twins(
            lambda m, x: m.fc(flat(F.max_pool2d(F.conv2d(x, m.kernel, padding=1), 3, 1)) * m.gain),
            lambda m, x: m.fc(
                flat(TF.max_pool2d(TF.conv2d(x, m.kernel, padding=1), 3, 1)) * m.gain
            ),
            kernel=[(3, 3, 3, 3)] * 2,
            gain=[27, 27],
            fc=HEAD,
        )
    ),
    "a transposed convolution of one's own": lambda: case(
        twins(
            lambda m, x: F.conv_transpose2d(x, m.kernel, groups=3),
            lambda m, x: TF.conv_transpose2d(x, m.kernel, groups=3),
            kernel=[(6, 2, 2, 1), (3, 2, 2, 2)],
        )
    ),
    "flattened as PyTorch does": lambda: case(
        twins(
            lambda m, x: m.fc(flat(m.conv(x).transpose(0, 3, 1, 2))),
            lambda m, x: m.fc(flat(m.conv(x))),
            conv=CONV,
            fc=HEAD,
        )
    ),
    "reshaped as PyTorch does": lambda: case(
        twins(
            lambda m, z: m.conv(m.fc(z).reshape(-1, 3, 3, 3).transpose(0, 2, 3, 1)),
            lambda m, z: m.conv(m.fc(z).reshape(-1, 3, 3, 3)),
            fc=("Linear", 4, 27),
            conv=CONV,
        ),
        CODES,
    ),
    "branches and a second input": lambda: case(
        twins(
            lambda m, x, z: m.fc(
                gl.concatenate([z, flat(gl.concatenate([m.conv(x), x[:, 2:, :3, :2]], -1))], 1)
            ),
            lambda m, x, z: m.fc(
                torch.cat([z, flat(torch.cat([m.conv(x), x[:, :2, 2:, :3]], 1))], 1)
            ),
            conv=CONV,
            fc=("Linear", 49, 2),
        ),
        PICTURES,
        CODES,
    ),
    "gates, scales and positions": lambda: case(
        twins(
            lambda m, x: m.fc(flat(doubled(x * m.gate(x.mean((1, 2)))[:, None, None] * m.scale))),
            lambda m, x: m.fc(
                flat(TF.interpolate(x * m.gate(x.mean((2, 3)))[..., None, None] * m.scale, 10))
            ),
            gate=("Linear", 3, 3),
            scale=[3, (3, 1, 1)],
            fc=("Linear", 300, 2),
        )
    ),
    "a picture as a parameter": lambda: case(
        twins(*[lambda m, x: m.conv(x + m.at)] * 2, at=[(1, 5, 5, 3), (1, 3, 5, 5)], conv=CONV)
    ),
    "a residual after flattening": lambda: case(
        twins(
            *[lambda m, x: m.fc((h := flat(m.conv(x))) + m.mix(h))] * 2,
            conv=CONV,
            mix=("Linear", 27, 27),
            fc=HEAD,
        )
    ),
    "text through Conv1d": lambda: case(
        twins(
            lambda m, x: m.fc(flat(m.norm(m.conv(m.table(x))))),
            lambda m, x: m.fc(flat(m.norm(m.conv(m.table(x).mT)))),
            table=("Embedding", 9, 3),
            conv=("Conv1d", 3, 3, 3),
            norm=("BatchNorm1d", 3),
            fc=("Linear", 12, 2),
        ),
        IDS,
    ),
    "frames into an LSTM": lambda: case(
        twins(
            *[lambda m, x: m.fc(m.rnn(m.conv(x).reshape(1, -1, 27))[0][:, -1])] * 2,
            conv=CONV,
            rnn=("LSTM", 27, 27),
            fc=HEAD,
        )
    ),
    "patches into a transformer": lambda: case(
        twins(
            lambda m, x: m.fc(m.block(m.conv(x).reshape(-1, 9, 4) + m.at)[:, 0]),
            lambda m, x: m.fc(m.block(m.conv(x).flatten(2).mT + m.at)[:, 0]),
            conv=("Conv2d", 3, 4, 3),
            at=[(1, 9, 4)] * 2,
            block=("TransformerEncoderLayer", 4, 2, 8),
            fc=("Linear", 4, 2),
        )
    ),
}


def normalised(flatten):
    return twins(
        lambda m, x: m.fc(flat(m.norm(m.conv(x)))),
        lambda m, x: m.fc(flatten(m.norm(m.conv(x).movedim(1, -1)))),
        conv=CONV,
        norm=("LayerNorm", 3),
        fc=HEAD,
    )


# Only PyTorch's output can tell what these mean.
DOUBTFUL = {
    "flattened with the channels last": lambda: case(normalised(flat)),
    "flattened with the channels moved back": lambda: case(
        normalised(lambda x: flat(x.movedim(-1, 1)))
    ),
    "feature maps as the input": lambda: case(
        chain("Flatten", ("Linear", 20, 2)), normal(2, 2, 2, 5)
    ),
    "a cube as a parameter": lambda: case(
        twins(*[lambda m, x: m.conv(x) + m.at] * 2, at=[(3, 3, 3)] * 2, conv=CONV)
    ),
    "a sequence turned for BatchNorm1d and back": lambda: case(
        twins(
            lambda m, x: m.fc(flat(m.norm(m.table(x)))),
            lambda m, x: m.fc(flat(m.norm(m.table(x).mT).mT)),
            table=("Embedding", 9, 3),
            norm=("BatchNorm1d", 3),
            fc=("Linear", 18, 2),
        ),
        IDS,
    ),
    "channels picked": lambda: case(
        twins(
            lambda m, x: m.fc(flat(m.conv(x)[..., [2, 0, 1]])),
            lambda m, x: m.fc(flat(m.conv(x)[:, [2, 0, 1]])),
            conv=CONV,
            fc=HEAD,
        )
    ),
}

# The same lines compute something else here, whatever the weights.
IMPOSSIBLE = {
    "means of parts of a flattened image": lambda: case(
        twins(*[lambda m, x: flat(m.conv(x)).reshape(-1, 3, 9).mean(-1)] * 2, conv=CONV)
    ),
    "groups of a flattened image": lambda: case(chain(CONV, "Flatten", ("GroupNorm", 3, 27), HEAD)),
    "a flat output": lambda: case(chain(CONV, "Flatten")),
    "a flat input": lambda: case(chain(("Reshape", 5, 5, 3), CONV), normal(2, 75)),
    "other channels": lambda: case(
        chain(CONV, "Flatten", ("Reshape", 3, 1, 9), ("Conv2d", 9, 2, 1))
    ),
    "a part of a flat image": lambda: case(
        twins(*[lambda m, x: m.fc(flat(m.conv(x))[:, :9])] * 2, conv=CONV, fc=("Linear", 9, 2))
    ),
    "rows of an image": lambda: case(
        twins(*[lambda m, x: m.fc(m.conv(x).reshape(-1, 3, 9))] * 2, conv=CONV, fc=("Linear", 9, 2))
    ),
    "a part of a vector as an image": lambda: case(
        twins(
            *[lambda m, z: m.conv(m.fc(z)[:, :27].reshape(-1, 3, 3, 3))] * 2,
            fc=("Linear", 4, 30),
            conv=CONV,
        ),
        CODES,
    ),
    "enlarged before a convolution": lambda: case(
        twins(
            lambda m, z: m.conv(doubled(m.fc(z).reshape(-1, 3, 3, 3))),
            lambda m, z: m.conv(TF.interpolate(m.fc(z).reshape(-1, 3, 3, 3), 6)),
            fc=("Linear", 4, 27),
            conv=CONV,
        ),
        CODES,
    ),
    "a fixed mask": lambda: case(
        twins(
            lambda m, x: m.fc(flat(m.conv(x)) * gl.arange(27)),
            lambda m, x: m.fc(flat(m.conv(x)) * torch.arange(27)),
            conv=CONV,
            fc=HEAD,
        )
    ),
}


def values(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", CONVERTED)
def test_converted_models_give_pytorchs_outputs(name, batch):
    (ours, theirs), inputs = CONVERTED[name]()
    state, expected = prepared(theirs, inputs)
    assert gl.from_torch(ours, state, tuple(np.zeros_like(x[:batch]) for x in inputs)) is ours
    assert ours.training
    assert_same_output(ours, inputs, expected)


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubt_is_refused_unless_the_output_settles_it(name):
    (ours, theirs), inputs = DOUBTFUL[name]()
    state, expected = prepared(theirs, inputs)
    with pytest.raises(UsageError, match=r"cannot be sure.*expected_output"):
        gl.from_torch(ours, state, inputs)
    assert_same_output(
        gl.from_torch(ours, state, inputs, expected_output=expected), inputs, expected
    )


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_what_no_weights_can_match_is_refused_and_changes_nothing(name):
    (ours, theirs), inputs = IMPOSSIBLE[name]()
    (state, expected), before = prepared(theirs, inputs), values(ours)
    with pytest.raises(UsageError, match="cannot be sure"):
        gl.from_torch(ours, state, inputs)
    with pytest.raises(UsageError, match="differs from expected_output"):
        gl.from_torch(ours, state, inputs, expected_output=expected)
    assert values(ours) == before


def test_pictures_in_pytorchs_layout_are_not_taken_for_ours():
    ours, theirs = chain("Flatten", ("Linear", 75, 2))
    with pytest.raises(UsageError, match="Linear '1'"):
        gl.from_torch(ours, theirs.state_dict(), PICTURES.transpose(0, 3, 1, 2))


def test_checkpoints_as_people_save_them():
    ours, theirs = chain(CONV, ("BatchNorm2d", 3), "Flatten", HEAD)
    state, _ = prepared(theirs, [PICTURES])
    saved = {f"module.{key}": x.bfloat16() for key, x in state.items() if "num_batches" not in key}
    expected = theirs.bfloat16().float()(torch.from_numpy(PICTURES).movedim(-1, 1))
    assert_same_output(gl.from_torch(ours, saved, PICTURES), [PICTURES], expected)


def test_mistakes_are_named():
    ours, theirs = chain(("Conv2d", 3, 4, 2))
    state, output = prepared(theirs, [PICTURES])
    idle = twins(*[lambda m, x: m.conv(x)] * 2, conv=CONV, fc=HEAD)
    for arguments, error, message in [
        ((theirs, state, PICTURES), DTypeError, r"torch\..*Sequential"),
        ((ours, theirs, PICTURES), DTypeError, r"state_dict\(\)"),
        ((ours, ours.state_dict(), PICTURES), DTypeError, "load_state_dict"),
        ((ours, {"model": state}, PICTURES), UsageError, "no value for '0.weight'.*no 'model'"),
        (
            (ours, {**state, "0.weight": normal(4, 2, 2, 3)}, PICTURES),
            ShapeError,
            r"\(4, 3, 2, 2\)",
        ),
        ((ours, state, PICTURES.shape), UsageError, "not a shape"),
        ((ours, state, PICTURES.transpose(0, 3, 1, 2)), ShapeError, "Channels come last"),
        ((ours, state, 0 * PICTURES, output), UsageError, "random"),
        ((ours, state, PICTURES, output[:1]), ShapeError, "same batch"),
        ((ours, state, PICTURES, output * np.nan), UsageError, "differs"),
        ((idle[0], idle[1].state_dict(), PICTURES), UsageError, "does not reach 'fc'"),
    ]:
        with pytest.raises(error, match=message):
            gl.from_torch(*arguments[:3], expected_output=next(iter(arguments[3:]), None))
