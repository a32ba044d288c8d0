"""How modules hold, name, copy and load their parts, and how layers refuse bad input."""

import copy
import pickle

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom import nn
from gradloom.backends.reference import HOST
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError


def ones(*shape):
    return np.ones(shape, np.float32)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 3)
        self.head = nn.Linear(3, 5)
        self.head.weight = self.embedding.weight
        self.calls = nn.Buffer(0)
        self.scale = nn.Parameter(1.0)

    def forward(self, ids):
        self.calls += 1
        return self.head(self.embedding(ids)) * self.scale


def values(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def test_a_tied_parameter_is_listed_once_but_saved_under_each_name():
    model = Tied()
    assert [*dict(model.named_parameters())] == ["scale", "embedding.weight", "head.bias"]
    assert [*dict(model.named_buffers())] == ["calls"]
    assert [*values(model)] == ["scale", "calls", "embedding.weight", "head.weight", "head.bias"]


def test_a_shared_layer_is_listed_once_and_runs_each_time():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.assign(3.0)
    model = nn.Sequential(layer, layer)
    assert (model.children(), model.modules(), len(model)) == ([layer], [model, layer], 2)
    assert model(ones(1)).item() == 9


def test_layers_are_found_in_plain_containers_and_without_super_init():
    class Careless(nn.Module):
        def __init__(self):
            self.layers = [nn.Linear(1, 1, bias=False), nn.Dropout()]
            self.heads = {"left": (nn.Parameter(0.0),)}
            self.words = ["not", "layers"]

    model = Careless()
    assert set(model.state_dict()) == {"layers.0.weight", "heads.left.0"}
    assert model.layers[1].training
    assert not model.eval().layers[1].training


def test_parts_that_cannot_be_named_are_refused():
    model = nn.Module()
    model.layers = {nn.ReLU()}
    with pytest.raises(UsageError, match="in a set"):
        model.parameters()
    model.layers = nn.Sequential(model)
    with pytest.raises(UsageError, match=r"inside itself, at 'layers\.0'"):
        model.parameters()


def test_a_parameter_is_not_silently_replaced_by_a_tensor():
    layer = nn.Linear(2, 2)
    with pytest.raises(UsageError, match=r"weight\.assign"):
        layer.weight = layer.weight * 2
    layer.bias = None
    assert [*layer.state_dict()] == ["weight"]


def test_state_dict_is_a_snapshot(device):
    model = nn.Linear(2, 2)
    grow = gl.compile(lambda: model.weight.assign(model.weight + 1))
    grow()
    snapshot, before = model.state_dict(), model.weight.numpy()
    for _ in range(2):  # loading it must not let the next step write into it either
        grow()
        np.testing.assert_array_equal(snapshot["weight"], before)
        model.load_state_dict(snapshot)
        np.testing.assert_array_equal(model.weight, before)


def test_loaded_weights_reach_a_function_that_is_already_compiled():
    model = nn.Linear(2, 1)
    run = gl.compile(model)
    run(ones(2))
    model.load_state_dict({"weight": [[1, 2]], "bias": np.float64([4])})
    assert run(ones(2)).item() == 7


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"head.bias": None}, UsageError, "no value for 'head.bias'"),
        ({"extra": ones(1)}, UsageError, "has no 'extra'"),
        ({"head.bias": ones(4)}, ShapeError, r"'head.bias' has shape \(5,\).*\(4,\)"),
        ({"head.bias": "text"}, DTypeError, "'head.bias' is no array"),
        ({"calls": 0.5}, DTypeError, "'calls' holds int32"),
        ({"head.weight": ones(5, 3)}, UsageError, "tied"),
    ],
)
def test_a_refused_state_dict_changes_nothing(change, error, message):
    model = Tied()
    before = values(model)
    state = {**Tied().state_dict(), "scale": 2.0, **change}
    with pytest.raises(error, match=message):
        model.load_state_dict({name: x for name, x in state.items() if x is not None})
    assert values(model) == before


def test_loading_what_matches():
    model = Tied()
    unmatched = model.load_state_dict({"head.weight": ones(5, 3), "extra": 0}, strict=False)
    assert unmatched == (["scale", "calls", "head.bias"], ["extra"])
    np.testing.assert_array_equal(model.embedding.weight, ones(5, 3))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_ties_and_flags_and_shares_nothing(clone):
    model = Tied().eval()
    model.scale.requires_grad = False
    before, twin = values(model), clone(model)
    assert values(twin) == before
    assert twin.head.weight is twin.embedding.weight
    assert not twin.training and not twin.scale.requires_grad
    twin.train().requires_grad_()([1])
    twin.head.weight.assign(0.0)
    assert values(model) == before
    assert not model.training and not model.scale.requires_grad


def test_a_compiled_model_follows_the_mode():
    model = nn.Sequential(nn.Sequential(nn.Dropout(0.5)))
    run = gl.compile(model)
    assert set(run(ones(99)).tolist()) == {0, 2}
    model.eval()
    assert set(run(ones(99)).tolist()) == {1}
    model.train()
    assert set(run(ones(99)).tolist()) == {0, 2}


def test_attention_dropout_follows_the_mode():
    layer, x = nn.MultiheadAttention(4, 2, dropout=0.5), gl.random.normal(size=(2, 6, 4))
    assert layer(x, x, x)[0].tolist() != layer(x, x, x)[0].tolist()
    layer.eval()
    output, weights = layer(x, x, x, need_weights=False)
    assert weights is None
    assert output.tolist() == layer(x, x, x)[0].tolist()


def test_attention_gives_zeros_where_every_key_is_masked():
    layer, x = nn.MultiheadAttention(4, 2), gl.random.normal(size=(1, 3, 4))
    output, weights = layer(x, x, x, key_padding_mask=np.ones((1, 3), bool))
    (gradient,) = gl.grad(output.sum() + weights.sum(), [x])
    assert not any(result.numpy().any() for result in (output, weights, gradient))


def test_building_layers_repeats_with_the_seed_and_launches_nothing(monkeypatch):
    def build():
        gl.seed(3)
        return nn.Sequential(Tied(), nn.Conv2d(1, 2, 3), nn.MultiheadAttention(4, 2), nn.RMSNorm(2))

    monkeypatch.setattr("gradloom.tensors.eager.current_device", pytest.fail)
    model = build()
    assert values(model) == values(build())
    assert {x._node.attribute.storage.device for x in model.parameters()} == {HOST}


def test_containers_index_slice_and_grow():
    first, second, third = nn.Linear(1, 2), nn.ReLU(), nn.Linear(2, 1)
    model = nn.Sequential(first, second).append(third)
    assert (model[0], model[-1], list(model[:2])) == (first, third, [first, second])
    tail = model[1:].append(first)
    assert [*dict(tail.named_children())] == ["1", "2", "3"]
    model[0] = third
    assert list(model) == [third, second, third]
    listed = nn.ModuleList([first, second]).extend([third])
    assert [*listed[2:].state_dict()] == ["0.weight", "0.bias"]
    with pytest.raises(RangeError, match="3 layers"):
        listed[3]


def test_a_sequential_takes_names():
    model = nn.Sequential({"body": nn.Linear(1, 2), "head": nn.ReLU()})
    assert model.body is model[0]
    assert [*model.state_dict()] == ["body.weight", "body.bias"]


def test_repr_shows_the_tree():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 3, bias=False)), nn.ReLU())
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): Sequential(",
        "    (0): Linear(in_features=2, out_features=3, bias=False)",
        "  )",
        "  (1): ReLU()",
        ")",
    ]


@pytest.mark.parametrize("prepare", [lambda model: model, gl.compile])
def test_a_shape_error_names_the_layer_its_place_and_the_remedy(prepare):
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(3136, 128),
    )
    with pytest.raises(ShapeError) as caught:
        prepare(model)(ones(2, 28, 28, 1))
    assert str(caught.value) == (
        "Linear (layer 4 of Sequential) expects 3136 input features, but got shape (2, 6272). "
        "Use nn.Linear(6272, 128)."
    )


def attend(*shape, **masks):
    return nn.MultiheadAttention(4, 2)(*[ones(*shape)] * 3, **masks)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Linear(784, 10)(ones(2, 28, 28)), ShapeError, "Flatten"),
        (lambda: nn.Linear(1, 10)(ones(5)), ShapeError, r"x\[\.\.\., None\]"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 3, 8, 8)), ShapeError, "Channels come last"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 8, 8, 1)), ShapeError, r"nn.Conv2d\(1, 4"),
        (lambda: nn.Conv2d(1, 4, 3)(ones(2, 8, 8)), ShapeError, "channel axis"),
        (lambda: nn.LayerNorm(3)(ones(2, 4)), ShapeError, r"LayerNorm\(4\)"),
        (lambda: nn.Flatten()(ones(4)), ShapeError, "batch axis"),
        (
            lambda: nn.Sequential(nn.ReLU(), nn.Sequential(nn.MaxPool2d(3)))(ones(1, 2, 2, 1)),
            ShapeError,
            r"Sequential \(layer 1 of Sequential\).*MaxPool2d \(layer 0 of Sequential\)",
        ),
        (lambda: nn.Sequential(nn.Embedding(2, 2))(ones(1)), DTypeError, r"Embedding \(layer 0"),
        (lambda: attend(2, 3, 5), ShapeError, r"\(2, 3, 5\)"),
        (lambda: attend(2, 3, 4, attn_mask=ones(2, 3, 3)), ShapeError, r"\(3, 3\) or \(4, 3, 3\)"),
        (lambda: attend(1, 1, 4, key_padding_mask=[[1]]), DTypeError, "mask == 0"),
        (lambda: nn.Linear(8 / 2, 1), UsageError, "in_features.*4.0.*//"),
        (lambda: nn.Embedding(0, 1), UsageError, "num_embeddings"),
        (lambda: nn.Linear(10**6, 10**6), ShapeError, "at most"),
        (lambda: nn.Conv2d(4, 4, 3, 1, 0, 1, 3), UsageError, "3 does not divide"),
        (lambda: nn.Conv2d(4, 4, 3, stride=0), UsageError, "stride"),
        (lambda: nn.LayerNorm([]), UsageError, "normalized_shape"),
        (lambda: nn.Dropout(1.5), UsageError, "from 0 to 1"),
        (lambda: nn.GELU("fast"), UsageError, "'none' or 'tanh'"),
        (lambda: nn.MSELoss(reduction="max"), UsageError, "'max'"),
        (lambda: nn.MultiheadAttention(5, 2), UsageError, "multiple"),
        (lambda: nn.MultiheadAttention(4, 2, batch_first=False), UsageError, "batch_first"),
        (lambda: nn.Sequential([nn.ReLU()]), DTypeError, r"\*layers"),
        (lambda: nn.Sequential(nn.ReLU), DTypeError, r"ReLU\(\.\.\.\)"),
        (lambda: nn.Sequential(gl.tanh), DTypeError, "subclass"),
        (lambda: nn.Sequential({"forward": nn.ReLU()}), UsageError, "'forward'"),
        (lambda: nn.ModuleList()(ones(1)), UsageError, "no forward"),
        (lambda: nn.ReLU().train(ones(1)), UsageError, "gl.fit"),
        (lambda: nn.ReLU().load_state_dict("model.safetensors"), DTypeError, "into="),
        (lambda: nn.ReLU().zero_grad(), UsageError, "minimize"),
        (lambda: nn.ReLU().to("cuda"), UsageError, "use_device"),
        (lambda: nn.ReLU().cuda(), UsageError, "use_device"),
        (lambda: nn.ReLU().register_buffer("mean", 0), UsageError, "nn.Buffer"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_attribute_error_inside_a_property_is_not_hidden():
    class Faulty(nn.Module):
        @property
        def width(self):
            return self.misspelt

    assert not hasattr(Faulty(), "cuda")
    with pytest.raises(AttributeError, match="misspelt"):
        _ = Faulty().width
