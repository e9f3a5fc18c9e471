"""Tables of numbers and text: CSV, TSV, JSON Lines and Parquet."""
