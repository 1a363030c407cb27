"""Benchmarks of singax against Flax, PyTorch and ONNX Runtime.

``scripts/benchmark`` runs this package, and docs/performance.md explains the method. A *contender*
is one framework running one net in one mode. Contenders take timed *turns* in alternating *rounds*,
each in a worker process of its own. Only those processes import the frameworks, so the main process
holds no threads, memory or device that they could need.
"""
