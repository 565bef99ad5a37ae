"""What a sandbox can reach: the gateway, the egress proxy, certificates and the sockets between them."""
