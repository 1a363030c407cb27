"""Holds singax to real Caffe. scripts/compare-caffe runs it."""
