"""Reads and writes records as JSON, CSV, TSV, XLSX, Parquet, plain lines and whole files."""
