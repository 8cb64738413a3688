"""The program: commands, processes and the management API."""
