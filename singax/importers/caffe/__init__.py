"""Caffe 1.0: its nets, solvers, data layers and weights."""
