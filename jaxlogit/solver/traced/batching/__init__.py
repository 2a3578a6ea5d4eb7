"""Many smooth fits in step, so that their passes over a shared X are one matrix product.

A lane's answer never depends on the other lanes. One that is not proven optimal is left unfinished.
"""
