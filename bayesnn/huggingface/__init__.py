"""All that knows transformers or peft. It needs `pip install ".[huggingface]"`."""

from typing import TYPE_CHECKING

from bayesnn._lazy import exports

if TYPE_CHECKING:
    from bayesnn.huggingface.trainer import ELBOTrainer

__all__ = ["ELBOTrainer"]
__getattr__ = exports(__name__, {"trainer": ["ELBOTrainer"]})
