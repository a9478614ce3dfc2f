"""The rig that tests share. `tests/conftest.py` offers most of it as fixtures.

Nothing here imports pytest, so the demo, the soak test and the benchmarks can use it too. Its threads
have names that begin with `rig-`, so a test for leaked threads can tell them from the product's.
"""
