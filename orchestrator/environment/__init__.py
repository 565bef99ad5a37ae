"""A sealed container of any image, with the services that run beside it."""
