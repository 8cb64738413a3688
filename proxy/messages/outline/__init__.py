"""What a request holds, read once, and the working copy that edits are made on."""
