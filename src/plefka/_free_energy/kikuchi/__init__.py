"""The Kikuchi free energy of overlapping regions, solved by a damped double-loop iteration."""
