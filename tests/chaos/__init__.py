"""Requests and batches for six models on two devices, through a seeded run of faults. `make chaos` runs it.

`cases.py` has the models and the requests, `faults.py` the harm, and `storm.py` brings them together. Every
answer must equal the one from a calm run beforehand. The seed fixes which faults and requests there are, and
not how they fall in time.
"""
