"""A ResNet-18 with the weights that Ross Wightman trained on ImageNet."""

import contextlib
import os
from pathlib import Path

import safetensors
import safetensors.numpy

from gradloom.errors import DataError, GradloomError
from gradloom.models import ResNet18

REPOSITORY = "timm/resnet18.a1_in1k"
_FILE_NAME = "model.safetensors"
_IMAGENET_CLASSES = 1000


class DownloadError(DataError):
    """The weights are not in the cache, and the hub does not give them."""


def pretrained_resnet18(
    num_classes: int | None = None, *, path: str | os.PathLike[str] | None = None
) -> ResNet18:
    """The ImageNet classifier, in eval mode. With `num_classes`, its last layer is a new one.

    It takes colour pictures as `gl.data.images` gives them. `path` is a copy of the hub's
    model.safetensors; without one, that file is downloaded once (47 MB).
    """
    model = ResNet18(_IMAGENET_CLASSES if num_classes is None else num_classes)
    path = _download() if path is None else Path(path)
    try:
        state = {
            # PyTorch's kernels are [out, in, height, width].
            name: array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
            for name, array in safetensors.numpy.load_file(path).items()
        }
        new_head = (
            {} if num_classes is None else {"fc.weight": model.fc.weight, "fc.bias": model.fc.bias}
        )
        model.load_state_dict(state | new_head)
    except (OSError, TypeError, safetensors.SafetensorError, GradloomError) as error:
        raise DataError(
            f"{path} is not the {_FILE_NAME} of {REPOSITORY} ({error}). Download it again."
        ) from None
    return model.eval()


def _download() -> Path:
    import huggingface_hub

    # The cache comes first, so that a later run never waits for the network.
    with contextlib.suppress(OSError):
        return Path(huggingface_hub.hf_hub_download(REPOSITORY, _FILE_NAME, local_files_only=True))
    try:
        return Path(huggingface_hub.hf_hub_download(REPOSITORY, _FILE_NAME))
    except Exception as error:  # which kinds depends on the client's version and its HTTP library
        raise DownloadError(
            f"Cannot download {REPOSITORY} from the Hugging Face hub ({type(error).__name__}). "
            "Check the connection, and that HF_HUB_OFFLINE is not set."
        ) from error
