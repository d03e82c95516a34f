"""Finds out which snapshot belongs to a `Trainer`, since trainings may share an output folder.

`search` goes through the snapshots, and compares the `settings`, the `data`, the `loss` and the
`call_site` of each. The evidence on the data is its `samples`, which a `reader` process gets, the
`objects` that make them, and the `files` that those name.
"""
