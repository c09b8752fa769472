"""The free-energy landscape: saddles, branches of solutions and phase transitions."""
