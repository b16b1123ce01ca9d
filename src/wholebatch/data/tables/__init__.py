"""The one reader of the user's data, for every command.

table = read_table("pairs.csv")
column = table.roles({"query": ["query", "question"]}, required=["query"])["query"]
dataset = table.convert(lambda row: {"text": as_text(row[column], column)}, {"text": Value("string")})
"""

from wholebatch.data.tables.sources import read_table
from wholebatch.data.tables.table import Table
from wholebatch.data.tables.values import BadRow, as_flag, as_list, as_number, as_text, is_blank

__all__ = ["BadRow", "Table", "as_flag", "as_list", "as_number", "as_text", "is_blank", "read_table"]
