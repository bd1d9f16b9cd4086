"""The values that the `exe` fixture can take."""

import pytest

ON_CPU = ["jit", "nodes"]
ON_EMULATOR = ["emulated-jit", "emulated-nodes"]
ON_GPU = [pytest.param(f"real-{mode}", marks=pytest.mark.gpu) for mode in ON_CPU]

on_every_device = pytest.mark.parametrize("exe", ON_CPU + ON_EMULATOR + ON_GPU, indirect=True)
