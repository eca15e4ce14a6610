"""The steps of change_team, which each rewrite a part of a snapshot."""
