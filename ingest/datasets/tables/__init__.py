"""Columns that a dataset's rows gain from elsewhere: side tables, and language.

In come a table's file, or the columns in which language is stored. Out comes a value per frame.

    side_tables             Validates and caches a table, and joins it to frames.
    table_files, csv_files  Parse its file.
    language                Turns stored annotations into one text for each frame.
"""
