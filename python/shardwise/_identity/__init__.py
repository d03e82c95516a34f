"""Describes a `Trainer`'s training, so that it can refuse a snapshot that is plainly another's.

The folder that the program names decides which snapshot is resumed. No comparison could decide
that, since a program may depend on anything. This one catches the usual mistakes, and runs none of
the program's code to do so. A `record` has the training's `settings`, `code` and `data`.
"""
