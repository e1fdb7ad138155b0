"""These tests need a second device: SITE_INTERP_TEST_DEVICE is simulated, cuda or mps."""

from tests import tiny

collect_ignore_glob = ["test_*.py"] * (tiny.DEVICE == "cpu")
