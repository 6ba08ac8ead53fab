"""Estimates a worker's speed and KV capacity from a model's `config.json` and a GPU's specifications.

- `architecture.py`, `families.py`: a model's sizes, and how each family's config gives them.
- `checkpoint.py`: finds and reads a config, with the precision of its weights.
- `gpus.py`: the known GPUs.
- `placement.py`: how a worker splits a model among its GPUs, and how much KV then fits.
- `steps.py`: the time of a step.
- `constants.py`, `constants.json`: the fitted constants of each engine and GPU generation, with their errors.

This package may import `sim/inputs.py`, `sim/engines` and `events`.
"""
