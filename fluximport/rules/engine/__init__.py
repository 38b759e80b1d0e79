"""The stages that run a rule list. `pipeline` calls them in order, and none changes what it is given."""
