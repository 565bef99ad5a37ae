"""Which provider keys a run is granted, and the placeholders and routes that stand for them."""
