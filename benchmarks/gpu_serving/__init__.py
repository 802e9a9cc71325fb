"""Random models of Llama 3.1 8B's shape under `hotseat up`, beside the device's floors and transformers.

Each benchmark measures Hotseat first, and opens the device itself only when `hotseat up` has ended: the
arbiter deals out the whole GPU, and leaves no room for another process's context.
"""
