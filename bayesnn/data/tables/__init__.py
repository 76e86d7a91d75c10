"""Tables: from files and data frames to typed columns.

formats and reading turn a file into cells. numbers, dates, categories and text parse cells.
fitting decides what each training column holds, and makes the objects in columns that encode it.
targets and weights read those two. gap_codes and leaks refuse columns that would mislead a model.
dataset puts these steps together.
"""

from bayesnn.saving.legacy import modules as old_modules

__getattr__ = old_modules.names_of(__name__)
