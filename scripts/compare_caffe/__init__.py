"""Checks the Caffe importer against real Caffe. ``scripts/compare-caffe`` runs it."""
