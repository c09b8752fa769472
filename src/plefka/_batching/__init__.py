"""Laying a `vmap` batch out for the device. Nothing here knows what is being computed."""
