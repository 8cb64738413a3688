"""Who is calling, and whether there is room: keys, limits and budgets."""
