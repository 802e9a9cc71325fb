"""OpenAI's Batch API. All of a batch's state is in the store, so any gateway can go on with any batch.

`routes.py` makes a batch, and `objects.py` spells it for the client. Every gateway has a `runner.py`, which
finds work in the store. It has `stages.py` turn a new batch's file into rows, by way of `input_file.py`.
`schedule.py` decides which lines run next, and by when, and `open_lines.py` gets them answered. At the end,
`stages.py` turns the rows into the files of results. `outlook.py` warns of a batch that will not end in time.
"""
