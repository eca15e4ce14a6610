"""Every table and all SQL: the rows of a chat, the hold, and the two dialects."""
