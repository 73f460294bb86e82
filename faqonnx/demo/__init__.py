"""The main job on a bundled model. models/digits.py makes the model and the data."""
