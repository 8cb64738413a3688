"""Where the ledger lies when the config names none."""

import hashlib
import os
from pathlib import Path


def state_folder() -> Path:
    # The XDG specification has a relative path ignored. systemd joins several folders with colons.
    if os.path.isabs(home := os.environ.get("XDG_STATE_HOME", "")):
        return Path(home, "seamline")
    if os.path.isabs(given := os.environ.get("STATE_DIRECTORY", "").partition(":")[0]):
        return Path(given)
    return Path(os.path.expanduser("~/.local/state/seamline"))


def default_ledger(config: Path | None) -> str:
    """Each config has its own. Links are not followed, since a deployment points the same link at each new file."""
    if config is None:
        return str(state_folder() / "ledger.db")
    digest = hashlib.sha256(os.fsencode(os.path.abspath(config))).hexdigest()
    return str(state_folder() / f"ledger-{digest[:16]}.db")
