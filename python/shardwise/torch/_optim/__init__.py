"""The sharded optimizer, and the rules by which it updates the weights."""
