"""Helpers that know no models: arrays, checks, devices, memory and progress."""
