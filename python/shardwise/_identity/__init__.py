"""Finds out which snapshot belongs to a `Trainer`, since trainings may share an output folder.

`search` goes through the snapshots, and compares the `record` and then the `data` of each. A record
has the `settings`, the `recipe`, the first `weights` and the `call_site`. The evidence on the data
is its `samples`, which a `reader` process gets, the `objects` that make them, and the `files` that
those name.
"""
