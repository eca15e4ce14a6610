"""A served chat, with no HTTP: its turn, its allow-list, its record and its edits."""
