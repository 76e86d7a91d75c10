"""Images: from files and arrays to pixels, or to a backbone's features."""

from typing import TYPE_CHECKING

from bayesnn._lazy import exports

if TYPE_CHECKING:
    from bayesnn.data.images.pixels import conform

__all__ = ["conform"]
__getattr__ = exports(__name__, {"pixels": ["conform"]})
