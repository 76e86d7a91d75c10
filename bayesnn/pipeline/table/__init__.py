"""The recipe for tables: a mixture that trains on folds, and calibrates on the rows held out."""
