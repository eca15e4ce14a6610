"""What a request to the web service does, what a client may see, and the command."""
