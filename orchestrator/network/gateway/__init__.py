"""The program in the gateway's container. It imports only the standard library, h11 and its own modules.

The host shares its configuration's types, its prices and the format of its record.
"""
