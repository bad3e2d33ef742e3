"""Grids of federations, and the tables and plots that come of them."""
