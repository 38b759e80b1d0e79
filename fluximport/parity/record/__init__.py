"""Recording one forward pass. Each recorder imports only its own framework."""
