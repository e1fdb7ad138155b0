"""How injections are fitted."""
