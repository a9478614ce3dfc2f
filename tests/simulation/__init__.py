"""The whole path of an event on a fake clock, with faults drawn from a seed. `world.py` is the way in."""
