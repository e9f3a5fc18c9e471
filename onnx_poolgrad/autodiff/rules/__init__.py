"""The gradient rules, a file for each family. Importing a file enters its rules in the table."""
