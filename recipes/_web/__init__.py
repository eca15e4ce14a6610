"""The HTTP layer over _chats: the routes, their bodies and streams, and the command."""
