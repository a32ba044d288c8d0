"""Which device is in use."""

import importlib

from gradloom import settings
from gradloom.backends.device import Device, DeviceInfo
from gradloom.backends.reference import HOST
from gradloom.errors import DeviceError

_opened: dict[str, Device] = {"reference": HOST}
_current: Device | None = None


def current_device() -> Device:
    if _current is None:
        use_device(settings.device_name() or "reference")
    assert _current is not None
    return _current


def use_device(name: str) -> DeviceInfo:
    """Run every later operation on the device `name`."""
    global _current
    if name not in _opened:
        backend, _, number = name.partition(":")
        try:
            module = importlib.import_module(f"gradloom.backends.{backend}")
        except ModuleNotFoundError:
            raise DeviceError(f"There is no device {name!r}.") from None
        _opened[name] = module.open_device(int(number or 0))
    _current = _opened[name]
    return _current.info


def devices() -> list[DeviceInfo]:
    """The devices that can be used here."""
    return [device.info for device in _opened.values()]
