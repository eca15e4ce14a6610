"""Each use of AutoGen's private attributes. Look here first when AutoGen changes.

AutoGen 0.7.5 has no public way to ask for these facts, or to steer a team that is running.
"""
