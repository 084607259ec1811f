"""Interatomic potentials for inference. It knows no package of models.

An adapter writes a model as a `Potential`, out of `features` and `layers`. A `Network` runs that on a `Graph`.
"""
