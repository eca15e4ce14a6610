"""The library behind state_persistence.py. Import its names from there.

Read it in this order:

    files.py              session, save and load: a conversation in a file
    snapshots.py          snapshot and restore: a conversation as bytes, for any store
    parts.py              the one walk over an agent or a team, and all within it
    saving.py, loading.py from those parts to a document, and back
    blocks.py             what every store does around its `async with` block
    autogen_internals/    each use of AutoGen's private attributes

Each other file is one step of these.
"""
