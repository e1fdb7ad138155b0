"""Figures and tables of the head-role studies."""
