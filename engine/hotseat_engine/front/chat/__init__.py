"""Makes a model's chat template serve any conversation, and learns from it how the model replies.

`format.py` has the `ChatFormat` that the rest of the front uses. At load it has `probe.py` find what the
template accepts, and `detection.py` find how the model writes calls and reasoning. For each request,
`history.py` fits the messages to the template, after `harmony.py` if the model is gpt-oss. `images.py`
renders a chat that has images.
"""
