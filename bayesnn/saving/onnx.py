"""A prediction with fixed draws as one ONNX file, checked against torch before it is kept."""

import contextlib
import importlib
import inspect
import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bayesnn import _torch
from bayesnn.errors import InputError
from bayesnn.posteriors import named_posteriors
from bayesnn.predicting.batches import split_batch
from bayesnn.predicting.moments import NoRuleError
from bayesnn.predicting.predictor import Predictor
from bayesnn.sampling.calls import Inputs, arguments_of, as_inputs, common_length
from bayesnn.sampling.draws import samples_each, turns_of

_MAX_BYTES = 2**31 - 2**24  # One protobuf message.
_TOLERANCE = 1e-3


class _Served(nn.Module):
    """Takes tensors in order, the last of them as `keywords`, and gives the results by name."""

    def __init__(self, predictor: Predictor, keywords: Sequence[str], level: float) -> None:
        super().__init__()
        self.predictor, self.keywords, self.level = predictor, keywords, level

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        count = len(inputs) - len(self.keywords)
        keywords = dict(zip(self.keywords, inputs[count:], strict=True))
        return self.predictor(*inputs[:count], **keywords).exportable_summary(self.level)


def write_onnx(
    predictor: Predictor, example: Inputs, path: Path, level: float, notes: dict[str, Any]
) -> None:
    """`predictor` holds its draws, on the CPU. `notes` go into the file's metadata, as JSON."""
    runtime = _runtime()
    example = split_batch(example)[0] if isinstance(example, Mapping) else example
    args, kwargs = arguments_of(as_inputs(predictor.model, example))
    tensors = [*args, *kwargs.values()]
    if not all(isinstance(each, Tensor) for each in tensors) or not common_length(tensors):
        raise InputError("the example must be tensors alone, each with a row for each example")
    named = dict(zip([*_names_of(predictor.model, len(args)), *kwargs], tensors, strict=True))
    _require_size(sum(tensor.nbytes for tensor in predictor.state_dict().values()))
    served = _Served(predictor, list(kwargs), level).eval()
    # Torch would take a dimension of 1 for a constant.
    traced, several, single = (_with_rows(named, count) for count in (2, 5, 1))
    with torch.no_grad():
        expected = served(*several.values())
        program = _exported(served, traced, list(expected))
    passes = importlib.import_module("onnx_ir.passes.common")
    passes.CommonSubexpressionEliminationPass()(program.model)  # The runtime misses many.
    # An output's name, such as "mean", may be one that the exporter gave to a step on the way.
    passes.NameFixPass()(program.model)
    program.model.producer_name = "bayesnn"
    notes = notes | ({"level": level} if "lower" in expected else {})
    program.model.metadata_props["bayesnn"] = json.dumps(notes, ensure_ascii=False)
    ir = importlib.import_module("onnx_ir")
    for node in program.model.graph.all_nodes():
        # The runtime folds constants through a Cast, but not through a CastLike.
        if node.op_type == "CastLike" and (dtype := node.inputs[1].dtype) is not None:
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", int(dtype))
            node.resize_inputs(1)
        node.metadata_props.clear()  # Stack traces, with the paths of the exporter's machine.
    # The program's own `save` moves large weights into a second file, whatever it is told.
    ir.save(program.model, path, format="protobuf")
    _require_same(runtime, path, [(several, expected), (single, _try(served, single))])


def require_room(model: nn.Module, num_samples: int) -> None:
    """Refuse draws that no file can hold, before they are made."""
    networks = model.model if isinstance(model, Predictor) else model
    count = samples_each(num_samples, len(turns_of(networks)))
    _require_size(count * sum(posterior.mean.nbytes for _, posterior in named_posteriors(model)))


def _require_size(num_bytes: int) -> None:
    if num_bytes > _MAX_BYTES:
        raise InputError(
            f"the draws take {num_bytes / 2**30:.1f} GiB, and an ONNX file holds 2; lower "
            "num_samples, or make fewer layers Bayesian"
        )


def _names_of(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if count == 1:
        return ["inputs"]
    return names[:count] if len(names) >= count else [f"inputs_{i}" for i in range(count)]


def _runtime() -> Any:
    try:
        importlib.import_module("onnxscript")
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise InputError(
            f"exporting needs {error.name}; run: pip install onnx onnxscript onnxruntime"
        ) from None


def _with_rows(example: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    return {name: rows.cpu()[torch.arange(count) % len(rows)] for name, rows in example.items()}


def _exported(served: _Served, example: dict[str, Tensor], outputs: list[str]) -> Any:
    def dimensions(tensor: Tensor) -> dict[int, Any]:
        is_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
        return {0: torch.export.Dim.DYNAMIC} | ({1: torch.export.Dim.AUTO} if is_tokens else {})

    inputs = tuple(example.values())
    try:
        with _quietly(), _torch.without_validation():  # Validation branches on the values.
            shapes = (tuple(map(dimensions, inputs)),)
            with _SqueezeFixedDims():
                program = torch.export.export(served, inputs, dynamic_shapes=shapes, strict=False)
            _require_any_batch_size(program)
            names: dict[str, Any] = {"input_names": list(example), "output_names": outputs}
            # The runtime optimises it. The exporter's own pass breaks two clips of one input.
            return torch.onnx.export(program, dynamo=True, verbose=False, optimize=False, **names)
    except NoRuleError:
        raise
    except Exception as error:  # The exporters raise errors of many kinds.
        if served.predictor.method == "moments" and any(named_posteriors(served.predictor)):
            raise InputError(
                f"torch cannot export this model's moments with any batch size "
                f"({_first_line(error)}); check that the plain model exports, with x.shape[0] for "
                "len(x), and if it does, pass num_samples= to export fixed draws instead"
            ) from error
        raise InputError(
            f"torch cannot export this model with any batch size ({_first_line(error)}); check "
            "that the plain model exports, with x.shape[0] for len(x), and give fit_posterior only "
            "the last layer, with nothing such as a log_softmax after it"
        ) from error


class _SqueezeFixedDims(TorchFunctionMode):
    """In ONNX, a bare `squeeze()` would drop the dimension of a batch of one too."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs:
            return args[0].reshape([size for size in args[0].shape if not _is_fixed_one(size)])
        return func(*args, **kwargs or {})


def _is_fixed_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size == 1


def _require_any_batch_size(program: torch.export.ExportedProgram) -> None:
    """Torch exports one side of a branch on the size, and notes a limit that ONNX then loses."""
    for name in program.graph_signature.user_inputs:
        (node,) = program.graph.find_nodes(op="placeholder", target=name)
        most = program.range_constraints[node.meta["val"].shape[0].node.expr].upper
        if most < 2**31 - 2:  # Some operators note the limit of their own indices.
            raise ValueError(f"it treats batches of over {most} rows differently")


def _try(served: _Served, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The results, or none if the model itself fails, as `squeeze()` may make it on one row."""
    with torch.no_grad(), contextlib.suppress(RuntimeError, IndexError, ValueError):
        return served(*inputs.values())
    return {}


def _require_same(
    runtime: Any, path: Path, trials: list[tuple[dict[str, Tensor], dict[str, Tensor]]]
) -> None:
    """Each trial is inputs, and the results that torch gives for them."""
    try:
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        arrays = ({name: rows.numpy() for name, rows in inputs.items()} for inputs, _ in trials)
        results = [dict(zip(names, session.run(names, each), strict=True)) for each in arrays]
    except Exception as error:  # Its errors have no base class of their own.
        raise InputError(
            f"ONNX Runtime cannot run this model ({_first_line(error)}); convert it to float32, "
            "and check that the plain model runs there"
        ) from error
    for (_, expected), actual in zip(trials, results, strict=True):
        for name, wanted in expected.items():
            if not _are_close(torch.from_numpy(actual[name]).double(), wanted.double()):
                raise InputError(
                    f"ONNX Runtime gives another {name} than torch, so nothing was written; check "
                    "that the model draws no random numbers in eval mode and treats every batch "
                    "size alike, and the example for NaN"
                )


def _are_close(actual: Tensor, wanted: Tensor) -> bool:
    scale = wanted.nan_to_num(0, 0, 0).abs().max().clamp_min(1).item()
    is_same_size = actual.numel() == wanted.numel()
    return is_same_size and torch.allclose(
        actual.flatten(), wanted.flatten(), 0, _TOLERANCE * scale
    )


def _first_line(error: Exception) -> str:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:160]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print whole graphs, and warn of their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
