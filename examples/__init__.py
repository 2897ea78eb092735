"""Rival methods and other uses, one short file each, written with the public names alone (docs/lab.md)."""
