"""Tables: from a file as somebody saved it to a model's input, and back to answers.

reading      csv_grid or workbooks give a grid, in which layout finds the table; parquet,
             json_records and frames have named columns already
cells        one column, which numbers, dates, spelling and terms interpret
dataset      `gl.data.table`, which calls learning for a new model and further for a saved one
inference    with task and personal, decides; columns and targets keep what they learnt
sentences    gives a text column the pretrained encoder, where a trial shows that it helps
splits       divides the rows by what time_order, groups and row_keys find in a survey
"""

from gradloom.data.tables.dataset import table
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.preprocessing import TablePreprocessing, Truth
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.reading import is_table_path, plain_numbers

__all__ = [
    "ReadOptions",
    "Table",
    "TablePreprocessing",
    "Truth",
    "is_table_path",
    "plain_numbers",
    "table",
]
