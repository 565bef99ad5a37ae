"""What a server is made from, and how it is started."""
