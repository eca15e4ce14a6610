"""The library behind state_persistence.py. Import its names from there.

To follow one save, read these in order:

    session.py          session, save and load: a conversation in a file
    files.py            the file's lock, and a write that a crash cannot break
    block.py            what every store does around its `async with` block
    ended_runs.py       the saves between two runs, and at an exit
    snapshot.py         snapshot and restore: a conversation as bytes
    loading.py          the steps of a load
    live_tree.py        an agent or a team, and all agents and teams within it
    saved_tree.py       the stored format, and a view of a saved state

The other files are their helpers. AutoGen 0.7.5 has no public way to ask for some facts, or to
steer a running team. All uses of its private attributes are in autogen_internals/, so look there
first when AutoGen changes.
"""
