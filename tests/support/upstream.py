"""Other projects' data files, which live beside the checkout and never in it."""

from pathlib import Path

import pytest

UPSTREAM = Path(__file__).resolve().parents[3] / "shared" / "upstream"

needs_upstream = pytest.mark.skipif(
    not UPSTREAM.is_dir(), reason="upstream's CRDs, examples and traces are not at ../shared"
)
