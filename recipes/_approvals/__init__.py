"""The details of approvals: the agent, its unfinished step, and the turn around it."""
