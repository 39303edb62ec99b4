"""From a `Formula` and a dataframe to numeric columns, and from new rows to the same columns.

formulaic parses the terms, decides which of them lose a level to the intercept, and supplies the contrasts and the
transforms with their state. It sees only stand-ins for the columns' names, so that no name can be taken for syntax.
"""
