"""Target (what runs) and Recipe (what is checked)."""
