"""The stress tests use the system tests' helpers and fixtures."""

import runpy
import sys
from pathlib import Path

SYSTEM_TESTS = Path(__file__).resolve().parents[1] / "system"
sys.path.insert(0, str(SYSTEM_TESTS))
fixtures = runpy.run_path(str(SYSTEM_TESTS / "conftest.py"))
isolated_settings, new_site, site = (fixtures[name] for name in ("isolated_settings", "new_site", "site"))
