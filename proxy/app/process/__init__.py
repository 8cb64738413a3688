"""Starting, supervising, reloading, handing over and draining."""
