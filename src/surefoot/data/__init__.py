"""Reads data sets, recognises the shape of their rows, and tokenises them into groups."""

from surefoot.data.dataset import DataSet, describe, load_data
from surefoot.data.files import read_rows, write_rows
from surefoot.data.rows.shapes import Purpose, example_for_grading

__all__ = ["DataSet", "Purpose", "describe", "example_for_grading", "load_data", "read_rows", "write_rows"]
