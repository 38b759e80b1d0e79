"""Reading scans, volumes, geometry tables and labels."""
