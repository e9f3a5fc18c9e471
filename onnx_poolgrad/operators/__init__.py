"""Our operators, a folder for each family. A module lists its records in OPERATORS."""
