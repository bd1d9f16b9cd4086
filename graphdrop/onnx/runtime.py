"""Runs a file in ONNX Runtime, node for node as it is written."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from graphdrop.base.errors import import_extra

# The element types that its Python interface has no arrays for.
_UNREACHABLE = re.compile(r"bfloat|float[468]e|int[24]\)|complex|sparse", re.IGNORECASE)


class UnsupportedError(ValueError):
    """ONNX Runtime lacks an operator, a version or a type that a valid file may have."""


class Session:
    def __init__(self, model: str | bytes, folder: str = "") -> None:
        """`model` is a path, or a model whose external data is in `folder`."""
        self._library = import_extra("onnxruntime", extra="onnx")
        options = self._library.SessionOptions()
        options.log_severity_level = 4
        # Its rewrites round differently once a Dropout is gone, and they copy the weights.
        options.graph_optimization_level = self._library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, bytes):
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, folder)
        try:
            self._session = self._library.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no narrower base.
            is_lacking = type(error).__name__ == "NotImplemented"
            reason = _reason(error).partition(". ")[0].rstrip(".")
            raise (UnsupportedError if is_lacking else ValueError)(reason) from None
        for value in (*self._session.get_inputs(), *self._session.get_outputs()):
            if _UNREACHABLE.search(value.type):
                raise UnsupportedError(f"{value.name!r} is a {value.type}, which NumPy lacks")

    def run(
        self, feed: Mapping[str, Any], names: Sequence[str], seconds: float | None = None
    ) -> list[Any]:
        """The outputs, from those of `feed` that it takes. A Loop may need a limit in `seconds`."""
        options = self._library.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(seconds or 0, setattr, (options, "terminate", True))
        if seconds:
            timer.start()
        own = {x.name: feed[x.name] for x in self._session.get_inputs() if x.name in feed}
        try:
            return list(self._session.run(list(names), own, options))
        except Exception as error:
            raise (TimeoutError if options.terminate else ValueError)(_reason(error)) from None
        finally:
            timer.cancel()


def _reason(error: Exception) -> str:
    """Without its code, the draft's name and the place in its own source."""
    text = re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    return re.sub(r"/onnxruntime_src/\S+ .*?\)( const)?( \[with .*?\])? ", "", text).strip()
