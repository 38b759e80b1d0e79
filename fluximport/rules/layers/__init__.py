"""One description for each kind of layer."""
