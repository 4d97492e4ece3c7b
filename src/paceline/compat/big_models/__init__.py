"""Accelerate's functions for models that do not fit on one device.

A device map gives each part of a model a place: a device, "cpu" or "disk". `planning` makes one,
`loading` fills the model by it, and `dispatch` adds the hooks of `alignment`, which fetch each
offloaded module's weights for the time that it runs.
"""
