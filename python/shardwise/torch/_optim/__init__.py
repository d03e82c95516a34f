"""The sharded optimizer, and the rules by which it updates the weights.

`optimizer.py` has what the program calls, `driver.py` the order of a step, and `rule.py` the
interface of the update itself.
"""
