"""How nnprofile presents a profile: tables for the terminal, and a page that adds charts to them."""
