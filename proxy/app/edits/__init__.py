"""Changes to the config file, as the commands and the management API make them."""
