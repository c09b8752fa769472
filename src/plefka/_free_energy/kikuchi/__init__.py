"""Kikuchi's free energy, whose regions overlap, solved by a damped double loop."""
