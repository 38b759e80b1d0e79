"""Reading a JAX program. Only this package knows the names and parameters of primitives."""
