"""A package of its own, or an installed nvImageCodec would hide the stand-in. NVIDIA's other packages stay in reach."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
