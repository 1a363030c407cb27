"""singax beside its peers; `scripts/benchmark` runs this, and docs/performance.md explains it.

Only `contenders` imports the frameworks, and only inside worker processes. The process that
directs them holds no threads, memory or device that they could want.
"""
