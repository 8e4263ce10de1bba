"""Columns that a dataset's rows gain from elsewhere: side tables, and language.

In come a table's file, or the columns in which language is stored. Out comes a value per frame.

    side_tables.py  Validates and caches a table, and joins it to frames.
    table_files.py  Parses its file.
    language.py     Turns stored annotations into one text for each frame.
"""
