"""How to reach each kind of destination. Nothing else knows a provider's format."""
