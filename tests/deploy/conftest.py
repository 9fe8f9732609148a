"""The slow tests of how gpuquota is deployed. Each file has a make target of its own."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))
