"""Recording and comparing activations. Nothing is imported here, as each recorder needs only its own framework."""
