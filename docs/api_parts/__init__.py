"""The parts from which `make_api.py` puts the reference together."""
