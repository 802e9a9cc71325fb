"""Vision towers, which turn an image's pixels into the embeddings of its placeholder tokens.

A processor cuts an image into one or more *tiles*. A tile's patches attend to each other, and its tokens are
one run in the prompt. `spec.py` has the kinds of tower, and `tower.py` what their torch halves share.
`vit.py` has those of Idefics3, Gemma 3 and Qwen, and `gemma4.py` the two of Gemma 4.
"""
