"""Helpers that do not depend on any model: arrays, checks, devices, memory and progress."""
